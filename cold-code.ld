/* Moves code that seldom or never runs to the end of each program. A page fault maps 64 KiB, so
 * left among the rest, all of it would be resident. A pattern that matches nothing does no harm. */
SECTIONS {
  .text.seldom : {
    /* What a static C library brings along: formats, character sets, a loader and a resolver. */
    *libc.a:*printf*.o(.text) *libc.a:*scanf*.o(.text) *libc.a:strto[df]*.o(.text)
    *libc.a:strtold*.o(.text) *libc.a:mul*.o(.text) *libc.a:div*.o(.text)
    *libc.a:gconv*.o(.text) *libc.a:*locale*.o(.text) *libc.a:*gettext.o(.text)
    *libc.a:loadmsgcat.o(.text) *libc.a:plural*.o(.text) *libc.a:w[fg]*ops.o(.text)
    *libc.a:dl-close.o(.text) *libc.a:dl-deps.o(.text) *libc.a:dl-profile.o(.text)
    *libc.a:res*.o(.text) *libc.a:ifaddrs.o(.text) *libc.a:str*case*-*.o(.text .text.*)

    /* Backtraces, and the metadata service's TCP/IP stack. */
    *(.text.*5gimli* .text.*9addr2line* .text.*12backtrace_rs* .text.*14rustc_demangle*)
    *(.text.*7smoltcp* .text.*4mmds*)
  }
} INSERT AFTER .text;
