/* How an operator starts and ends on trn3. Part of runtime.c.
 *
 * The firmware calls with register windows, which this compiler and assembler do not know. So `entry` and `retw.n`
 * are given as bytes, and all else runs within one window. */
#include <errno.h>
#include <setjmp.h>

/* The data's 8 KiB have no room for a heap, so it lies on the stack, which has about 140 KiB. */
#define HEAP_BYTES (64 << 10)

/* What src/kernels/mod.rs writes for each call. It lies among the code, which can be read only by whole words. */
struct site {
    opentrn_function *function;
    uint32_t cores, outputs, inputs;
    uint32_t tensors[];
};

static jmp_buf finished;
static char *heap_start, *heap_next;

/* `opentrn_load` is called once, and returns 0. Each kernel has turned the window and put its site in a2 when it jumps
 * to `opentrn_trampoline`. The 32 bytes below a1 are where the caller's registers spill. */
__asm__(".section .text.opentrn_load, \"ax\"\n"
        ".align 4\n"
        ".global opentrn_load, opentrn_trampoline\n"
        ".type opentrn_load, @function\n"
        "opentrn_load:\n"
        "    .byte 0x36, 0x41, 0x00, 0x0c, 0x02, 0x1d, 0xf0\n"
        ".size opentrn_load, . - opentrn_load\n"
        ".align 4\n"
        ".type opentrn_trampoline, @function\n"
        "opentrn_trampoline:\n"
        "    mov a15, a0\n"
        "    mov a3, a7\n"
        "    addi a1, a1, -32\n"
        "    call0 opentrn_kernel\n"
        "    addi a1, a1, 32\n"
        "    mov a0, a15\n"
        "    .byte 0x1d, 0xf0\n"
        ".size opentrn_trampoline, . - opentrn_trampoline\n"
        ".previous");

void *sbrk(ptrdiff_t bytes) {
    if (bytes < heap_start - heap_next || bytes > heap_start + HEAP_BYTES - heap_next) {
        errno = ENOMEM;
        return (void *)-1;
    }
    heap_next += bytes;
    return heap_next - bytes;
}

__attribute__((noreturn)) static void finish(void) { longjmp(finished, 1); }

/* `port` is null on a chip, which cannot print. */
void opentrn_kernel(const volatile struct site *site, volatile char *port) {
    if (opentrn_core_id() >= site->cores) return;

    /* The chip keeps globals from call to call, and an operator expects fresh ones. */
    extern char opentrn_globals[], opentrn_globals_end[];
    size_t globals_bytes = opentrn_globals_end - opentrn_globals;
    char *fresh = __builtin_alloca(globals_bytes);
    memcpy(fresh, opentrn_globals, globals_bytes);

    uint32_t words = (site->outputs + site->inputs) * sizeof(opentrn_tensor) / 4;
    uint32_t *copy = __builtin_alloca(4 * words);
    for (uint32_t n = 0; n < words; n++) copy[n] = site->tensors[n];
    const opentrn_tensor *tensors = (const opentrn_tensor *)copy;
    opentrn_call call = {site->cores, site->outputs, site->inputs, tensors, tensors + site->outputs, NULL, {0, 0}};

    heap_start = heap_next = __builtin_alloca(HEAP_BYTES);
    console_port = port;
    if (!setjmp(finished)) run(&call, site->function);
    /* Stores to SBUF and HBM must arrive before the call completes. */
    __asm__ volatile("memw" ::: "memory");
    memcpy(opentrn_globals, fresh, globals_bytes);
}
