//! Any slots survive decoding, printing, parsing and encoding.
#![no_main]

use libfuzzer_sys::fuzz_target;
use opentrn_isa::{assemble_line, disassemble};

fuzz_target!(|stream: &[u8]| {
    for (line, slot) in disassemble(stream).zip(stream.as_chunks().0) {
        assert_eq!(assemble_line(&line).as_ref(), Ok(slot), "{line}");
    }
});
