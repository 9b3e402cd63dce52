/* One image in RAM. To move it, give -Wl,--defsym=dla_image_base=ADDRESS before this script. */
ENTRY(_start)
PHDRS { code PT_LOAD; data PT_LOAD; }
SECTIONS {
    . = DEFINED(dla_image_base) ? dla_image_base : ${image_base};
    .text : { KEEP(*(.text.start)) *(.text .text.*) } :code
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }
    .data : ALIGN(16) { *(.data .data.* .sdata .sdata.*) } :data
    .bss : ALIGN(16) {
        dla_bss_start = .;
        *(.sbss .sbss.* .bss .bss.* COMMON)
        . = ALIGN(16);
        dla_bss_end = .;
        . += 8K;
        dla_stack_end = .;
    }
    /DISCARD/ : { *(.eh_frame .note .note.*) }
}
${assertions}
