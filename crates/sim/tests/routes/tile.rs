//! An operand on the chip, and how assembly spells it.

pub const PARTITION: usize = 0x40000;

#[derive(Clone, Copy)]
pub struct Tile {
    pub memory: &'static str,
    pub first_row: usize,
    pub rows: usize,
    pub offset: usize,
    pub len: usize,
    /// Of an element.
    pub size: usize,
}

impl Tile {
    pub fn dtype(&self) -> &'static str {
        if self.size == 2 { "bf16" } else { "f32" }
    }

    pub fn bytes(&self) -> usize {
        self.len * self.size
    }

    pub fn operand(&self) -> String {
        format!(
            "{}({},{})[{}]",
            self.memory, self.first_row, self.offset, self.len
        )
    }

    pub fn field(&self, name: &str) -> String {
        format!("{name}={} {name}_type={}", self.operand(), self.dtype())
    }

    pub fn side(&self) -> String {
        let Tile {
            first_row,
            offset,
            rows,
            ..
        } = self;
        format!(
            "SB({first_row},{offset})[{},{rows}:{PARTITION}]",
            self.bytes()
        )
    }

    pub fn dma(&self, name: &str) -> String {
        let start = self.first_row * PARTITION + self.offset;
        let (run, rows) = (self.bytes(), self.rows);
        format!("{name}=var(SB,{start}) {name}_run={run} {name}_loops=[{rows}:{PARTITION}]")
    }
}
