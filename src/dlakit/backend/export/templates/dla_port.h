/* All that the runtime needs of the board. Those in dla_port.c are weak: define your own to replace any of them. */
#ifndef DLA_PORT_H
#define DLA_PORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the CPU adds to an address of the accelerator's to reach the same memory, as through an uncached alias. */
#ifndef DLA_CPU_OFFSET
#define DLA_CPU_OFFSET 0
#endif

/* 1 makes dla_init quicker, and blind to a .bin file that is missing or damaged. */
#ifndef DLA_SKIP_CRC
#define DLA_SKIP_CRC 0
#endif

/* A register, by its offset in bytes. Neither may be reordered with any other access, to registers or to memory. */
uint32_t dla_port_read(uint32_t offset);
void dla_port_write(uint32_t offset, uint32_t value);

/* Writes the cache's dirty lines to memory. */
void dla_port_flush(const void *start, size_t size);

/* Drops the cache's lines. None of them is dirty. */
void dla_port_invalidate(void *start, size_t size);

/* A clock for the time-out. It may wrap. */
uint32_t dla_port_milliseconds(void);

/* With DLA_INTERRUPT: may sleep while *woken is 0, and must return now and then for the time-out to be noticed. */
void dla_port_sleep(const volatile int *woken);

/* Only the self-test prints. */
void dla_port_putchar(char character);

#ifdef __cplusplus
}
#endif

#endif
