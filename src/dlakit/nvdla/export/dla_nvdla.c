/* Plays the register sequence in instructions.bin. */
#include "dla_private.h"

/* An instruction is 16 bits: 4 of operation, 5 of unit and 7 of register. Its operands follow it, low half first. */
enum operation {
    END,
    WRITE_0,
    WRITE_1,
    WRITE_16,
    WRITE_32,
    WRITE_MANY, /* a count, and that many 16-bit values for the one register */
    SELECT_0,   /* a register group */
    SELECT_1,
    POLL,       /* until the register has the bits of a 32-bit mask */
    AWAIT,      /* the interrupts of a 32-bit mask */
    ACKNOWLEDGE /* likewise */
};

#define UNIT_BYTES 0x1000u

/* The units that the network uses, each with the first bit of each of its pairs of interrupts. Block 0 ends them. */
static const struct { uint32_t block, interrupts; } units[] = NVDLA_UNITS;

static const uintptr_t jobs[] = NVDLA_JOBS;

/* Each unit takes its two register groups in turn, and the sequence was recorded with all of them at group 0. After
   an odd number of layers a unit is at group 1: then its groups change places, and so do its interrupts. */
static uint32_t swapped_units, swapped_interrupts;

static enum dla_status find_groups(void) {
    swapped_units = swapped_interrupts = 0;
    for (size_t i = 0; units[i].block; i++) {
        uint32_t base = units[i].block * UNIT_BYTES;
        if (dla_port_read(base + NVDLA_UNIT_STATUS)) return DLA_ERROR_BUSY;
        if (dla_port_read(base + NVDLA_UNIT_POINTER) & NVDLA_CONSUMER) {
            swapped_units |= (uint32_t)1 << units[i].block;
            swapped_interrupts |= units[i].interrupts;
        }
    }
    return DLA_OK;
}

static uint32_t as_raised(uint32_t recorded) {
    uint32_t first = swapped_interrupts, second = first << 1;
    return (recorded & ~(first | second)) | (recorded & first) << 1 | (recorded & second) >> 1;
}

static void mask_interrupts(void) {
    dla_port_write(NVDLA_INTERRUPT_MASK, NVDLA_ALL_INTERRUPTS);
    /* Writes are posted. Reading makes sure that this one has arrived. */
    (void)dla_port_read(NVDLA_INTERRUPT_MASK);
}

/* The status register alone says what has finished, so interrupts may come in any order, or together. */
void dla_interrupt(void) {
    mask_interrupts();
    dla_woken = 1;
}

static bool wait_for(uint32_t offset, uint32_t bits, bool may_sleep) {
    for (;;) {
        /* The clock is read first, so that being held up between the two is no time-out. */
        bool expired = dla_expired();
        uint32_t missing = bits & ~dla_port_read(offset);
        if (!missing || expired) return !missing;
        if (may_sleep) {
            dla_woken = 0;
            dla_port_write(NVDLA_INTERRUPT_MASK, NVDLA_ALL_INTERRUPTS & ~missing);
            if (!dla_sleep_until_woken()) {
                mask_interrupts();
                return false;
            }
        }
    }
}

enum dla_status dla_device_init(void) {
    if (dla_port_read(DLA_IDENTITY) != NVDLA_VERSION) return DLA_ERROR_NO_DEVICE;
    mask_interrupts();
    return find_groups();
}

enum dla_status dla_device_run(uint32_t job) {
    const uint16_t *next = dla_pointer(jobs[job]);
    enum dla_status status = find_groups();
    while (status == DLA_OK) {
        uint32_t operation = *next >> 12, block = *next >> 7 & 31, value = 0;
        uint32_t offset = block * UNIT_BYTES + (*next++ & 127u) * 4;
        if (operation == WRITE_32 || operation >= POLL) {
            value = next[0] | (uint32_t)next[1] << 16;
            next += 2;
        }
        switch (operation) {
        case END: return DLA_OK;
        case WRITE_0:
        case WRITE_1: dla_port_write(offset, operation == WRITE_1); break;
        case WRITE_16: dla_port_write(offset, *next++); break;
        case WRITE_32: dla_port_write(offset, value); break;
        case WRITE_MANY:
            for (uint32_t count = *next++; count; count--) dla_port_write(offset, *next++);
            break;
        case SELECT_0:
        case SELECT_1: dla_port_write(offset, (operation == SELECT_1) ^ (swapped_units >> block & 1)); break;
        case POLL:
            if (!wait_for(offset, value, false)) status = DLA_ERROR_TIMEOUT;
            break;
        case AWAIT:
            if (!wait_for(offset, as_raised(value), dla_uses_interrupts)) status = DLA_ERROR_TIMEOUT;
            break;
        case ACKNOWLEDGE: dla_port_write(offset, as_raised(value)); break;
        default: status = DLA_ERROR_NOT_LOADED;
        }
    }
    return status;
}
