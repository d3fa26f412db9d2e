/* A library for trn3, whose runtime relocates the code and the data apart. src/kernels/mod.rs has the same addresses. */
PHDRS { code PT_LOAD FLAGS(5); data PT_LOAD FLAGS(6); }
ENTRY(opentrn_load)
EXTERN(opentrn_trampoline)

SECTIONS {
    . = 0x01000000;
    .text : { *(.literal .text .literal.* .text.* .irom*) . = ALIGN(4); } :code
    . = 0x02000000;
    .opentrn : { LONG(2) LONG(opentrn_cores) LONG(opentrn_trampoline) KEEP(*(.opentrn)) } :data
    .data : {
        . = ALIGN(4);
        opentrn_constructors = .;
        KEEP(*(SORT(.init_array.*) .init_array .ctors .ctors.*))
        opentrn_constructors_end = .;
        *(.rodata .rodata.* .srodata*)
        . = ALIGN(4);
        opentrn_globals = .;
        *(.data .data.* .sdata*)
    } :data
    .bss : { *(.sbss* .bss .bss.* COMMON) . = ALIGN(16); opentrn_globals_end = .; } :data
    /DISCARD/ : { *(.eh_frame .comment .xt.prop* .xt.lit*) }
}
