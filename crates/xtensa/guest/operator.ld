/* A core's private memory, above its stack. src/map.rs has the same addresses. */
MEMORY { private : ORIGIN = 0x84080000, LENGTH = 1536K }
PHDRS { code PT_LOAD FLAGS(5); data PT_LOAD FLAGS(6); }
ENTRY(opentrn_start)

SECTIONS {
    .text : { *(.literal .text .literal.* .text.* .irom*) . = ALIGN(4); } >private :code
    .opentrn : { LONG(1) LONG(opentrn_cores) KEEP(*(.opentrn)) } >private :data
    .data : {
        . = ALIGN(4);
        opentrn_constructors = .;
        KEEP(*(SORT(.init_array.*) .init_array .ctors .ctors.*))
        opentrn_constructors_end = .;
        *(.rodata .rodata.* .srodata* .data .data.* .sdata*)
    } >private :data
    .bss : { *(.sbss* .bss .bss.* COMMON) . = ALIGN(16); } >private :data
    __heap_start = .;
    __heap_end = ORIGIN(private) + LENGTH(private);
    /DISCARD/ : { *(.eh_frame .comment .xt.prop* .xt.lit*) }
}
