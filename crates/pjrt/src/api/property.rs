//! `PJRT_NamedValue`, in the types that we give.

use super::Header;

const INTEGERS: i32 = 2;
const FLOAT: i32 = 3;

#[repr(C)]
pub struct Property {
    header: Header,
    name: &'static u8,
    name_length: usize,
    kind: i32,
    value: Value,
    count: usize,
}

#[repr(C)]
union Value {
    float: f32,
    integers: &'static i64,
}

impl Property {
    pub fn float(name: &'static str, float: f32) -> Property {
        Property::new(name, FLOAT, Value { float }, 1)
    }

    pub fn integers(name: &'static str, list: &'static [i64]) -> Property {
        Property::new(name, INTEGERS, Value { integers: &list[0] }, list.len())
    }

    fn new(name: &'static str, kind: i32, value: Value, count: usize) -> Property {
        Property {
            header: Header::of_size(size_of::<Property>()),
            name: &name.as_bytes()[0],
            name_length: name.len(),
            kind,
            value,
            count,
        }
    }
}
