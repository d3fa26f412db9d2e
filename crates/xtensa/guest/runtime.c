/* How an operator starts and ends, and what picolibc needs of a system. Linked into every library. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "opentrn.h"

static volatile char *console_port = (volatile char *)0x00110000;
static uint32_t core_count;
static char last_printed = '\n';

static int put(char letter, FILE *file) {
    (void)file;
    last_printed = letter;
    if (console_port) *console_port = letter;
    return (unsigned char)letter;
}

static FILE console = FDEV_SETUP_STREAM(put, NULL, NULL, _FDEV_SETUP_WRITE);
FILE *const stdin = &console;
FILE *const stdout = &console;
FILE *const stderr = &console;

/* Picolibc's reads whole words around its source, which may be past a tensor's end or another core's to write. */
__attribute__((optimize("no-tree-loop-distribute-patterns"))) void *memcpy(void *to, const void *from, size_t bytes) {
    typedef uint32_t __attribute__((may_alias)) word;
    char *next = to, *end = next + bytes;
    const char *source = from;
    if ((((uintptr_t)next ^ (uintptr_t)source) & 3) == 0) {
        while (next != end && (uintptr_t)next & 3) *next++ = *source++;
        for (; end - next >= 4; next += 4, source += 4) *(word *)next = *(const word *)source;
    }
    while (next != end) *next++ = *source++;
    return to;
}

uint32_t opentrn_core_count(void) { return core_count; }

static void run(const opentrn_call *call, opentrn_function *function) {
    extern void (*const opentrn_constructors[])(void), (*const opentrn_constructors_end[])(void);
    core_count = call->core_count;
    for (void (*const *each)(void) = opentrn_constructors; each != opentrn_constructors_end; each++) (*each)();
    function(call);
}

#ifdef OPENTRN_TRN3
#include "kernels.inc"
#else
/* `halt`, which this assembler does not know. */
__attribute__((noreturn)) static inline void finish(void) {
    for (;;) __asm__ volatile(".byte 0x00, 0x52, 0x00" ::: "memory");
}

void opentrn_start(const opentrn_call *call, opentrn_function *function) {
    run(call, function);
    finish();
}
#endif

/* The emulator blames the caller, so this must stay a function. */
__attribute__((noipa)) void abort(void) {
    for (;;) __asm__ volatile("break 1, 15");
}

void _exit(int status) {
    if (status != 0) opentrn_fail("exit status %d", status);
    finish();
}

void opentrn_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (last_printed != '\n') putchar('\n');
    vprintf(format, arguments);
    va_end(arguments);
    /* Stops as if the caller had called `abort`. */
    __asm__ volatile("mov a0, %0\n\tbreak 1, 15" : : "r"(__builtin_return_address(0)) : "memory");
    __builtin_unreachable();
}
