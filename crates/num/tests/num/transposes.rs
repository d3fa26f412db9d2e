use opentrn_num::Element;
use opentrn_num::simd::Grid;

use crate::{levels, random_words};

#[test]
fn transposes_move_each_element_and_no_other_byte() {
    let mut words = random_words(7);
    let mut below = move |end: usize| words.next().unwrap() as usize % end;
    for round in 0..400 {
        let element = [Element::U8, Element::U16, Element::U32, Element::U64][round % 4];
        let size = element.bytes();
        let [rows, columns] = [0; 2].map(|_| {
            let most = [4, 40, 140][below(3)];
            1 + below(most)
        });
        let [from_pitch, to_pitch] = [columns, rows].map(|len| size * len + below(5));
        let [from, before] = [rows * from_pitch, columns * to_pitch]
            .map(|bytes| Vec::from_iter((0..bytes).map(|_| below(256) as u8)));
        let mut expected = before.clone();
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |n| (row, n))) {
            expected[column * to_pitch + row * size..][..size]
                .copy_from_slice(&from[row * from_pitch + column * size..][..size]);
        }
        for simd in levels() {
            let mut to = before.clone();
            simd.transpose(
                Grid::over(&from, from_pitch, [rows, columns], element),
                Grid::over_mut(&mut to, to_pitch, [columns, rows], element),
            );
            assert!(to == expected, "{simd:?}: {rows} by {columns} of {size}");
        }
    }
}
