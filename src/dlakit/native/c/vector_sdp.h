/* BS, BN and the converter to int8, for any instruction set with a fused multiply-add.
 *
 * No value in these units needs more than 49 bits, so doubles hold them all exactly, and a shift is a multiplication.
 * The includer supplies TARGET, LANES, the type Doubles and the vector_ functions.
 */
#include "blocks.h"
#include "numbers.h"

#define EACH(index) UNROLLED (int index = 0; index < RUN_PIXELS; index++)

/* This factor moves a tie away from zero, and is too close to one to move any other 49-bit number across a tie. */
#define TIE_BREAKER (1 + 0x1p-51)

TARGET INLINE Doubles round_and_offset(Doubles value) {
    return vector_fma(value, vector_of(TIE_BREAKER), vector_of(ROUNDER));
}

TARGET INLINE Doubles round_away(Doubles value) { return round_and_offset(value) - vector_of(ROUNDER); }

TARGET INLINE Doubles clamp(Doubles value, double low, double high) {
    return vector_min(vector_max(value, vector_of(low)), vector_of(high));
}

/* A short run repeats its last pixel. */
#define PLACE(stream, i) place_of(stream, channel, run, MIN(i, run->count - 1))

TARGET INLINE void load_run(Doubles *values, const Stream *stream, int channel, const Run *run) {
    if (stream->type == INT32)
        EACH (i) values[i] = vector_from_int32(PLACE(stream, i));
    else if (stream->type == INT8)
        EACH (i) values[i] = vector_from_int8(PLACE(stream, i));
    else
        EACH (i) values[i] = vector_from_int16(PLACE(stream, i));
}

/* A stage's settings in the form that the loop wants. */
typedef struct {
    int present, alu_kind, alu, multiplies, mul_kind, prelu, relu, wide_operand;
    double left, right;
} Stage;

static Stage stage_of(const Sdp *sdp, int index) {
    const Unit *unit = &sdp->units[index];
    int alu_kind = (int)sdp->operands[ALU_OPERAND(index)].kind, mul_kind = (int)sdp->operands[MUL_OPERAND(index)].kind;
    return (Stage){
        .present = (int)unit->present,
        .alu_kind = alu_kind,
        .alu = (int)unit->alu,
        .multiplies = mul_kind != ABSENT || unit->shift,
        .mul_kind = mul_kind,
        .prelu = (int)unit->prelu,
        .relu = (int)unit->relu,
        .wide_operand = unit->alu_shift > 16,
        .left = power_of_two(unit->alu_shift),
        .right = power_of_two(-unit->shift),
    };
}

TARGET INLINE Doubles addends_of(const Block *block, const Stage stages[2], int index, int channel) {
    Doubles operands = vector_load(&block->constants[ALU_OPERAND(index)][channel]);
    return clamp(operands * vector_of(stages[index].left), INT32_MIN, INT32_MAX);
}

TARGET INLINE Doubles factors_of(const Block *block, const Stage stages[2], int index, int channel) {
    return vector_load(&block->constants[MUL_OPERAND(index)][channel]) * vector_of(stages[index].right);
}

TARGET INLINE void apply_alu(Doubles *values, const Stage *stage, const Doubles *operands) {
    if (stage->alu == SUM)
        EACH (i) values[i] += operands[i];
    else if (stage->alu == MAXIMUM)
        EACH (i) values[i] = vector_max(values[i], operands[i]);
    else
        EACH (i) values[i] = vector_min(values[i], operands[i]);
}

TARGET INLINE void apply_multiplier(Doubles *values, const Stage *stage, const Doubles *factors) {
    if (!stage->prelu) {
        EACH (i) values[i] = round_away(values[i] * factors[i]);
        return;
    }
    EACH (i) {
        /* What skips the multiplier loses the 33rd bit of a sum. */
        Doubles kept = vector_if_negative(values[i] - vector_of(0x1p31), values[i], values[i] - vector_of(0x1p32));
        values[i] = vector_if_negative(values[i], round_away(values[i] * factors[i]), kept);
    }
}

TARGET INLINE void apply_stage(Doubles *values, const Block *block, const Stage *stage, int index, Doubles addend,
                               Doubles factor, int channel, const Run *run) {
    Doubles operands[RUN_PIXELS];
    if (!stage->present) return;
    if (stage->alu_kind == PER_ELEMENT) {
        load_run(operands, &block->streams[ALU_OPERAND(index)], channel, run);
        if (stage->alu == SUM && !stage->wide_operand) {
            EACH (i) values[i] = vector_fma(operands[i], vector_of(stage->left), values[i]);
        } else {
            EACH (i) operands[i] = clamp(operands[i] * vector_of(stage->left), INT32_MIN, INT32_MAX);
            apply_alu(values, stage, operands);
        }
    } else if (stage->alu_kind != ABSENT) {
        EACH (i) operands[i] = addend;
        apply_alu(values, stage, operands);
    }
    if (stage->mul_kind == PER_ELEMENT) {
        load_run(operands, &block->streams[MUL_OPERAND(index)], channel, run);
        EACH (i) operands[i] *= factor;
        apply_multiplier(values, stage, operands);
    } else if (stage->multiplies) {
        EACH (i) operands[i] = factor;
        apply_multiplier(values, stage, operands);
    }
    EACH (i) values[i] = clamp(values[i], stage->relu ? 0 : INT32_MIN, INT32_MAX);
}

TARGET static void finish_in_steps(const Block *block) {
    const Stage stages[2] = {stage_of(block->sdp, BS), stage_of(block->sdp, BN)};
    const Converter *converter = &block->sdp->converter;
    const double scale = (double)converter->scale * power_of_two(-converter->shift);
    const double offset = -(double)converter->offset * scale;
    const Word truncate = block->truncate;
    for (int channel = 0; channel < block->channels; channel += LANES) {
        Doubles addends[2] = {0}, factors[2] = {0};
        for (int index = BS; index <= BN; index++) {
            if (!stages[index].present) continue;
            addends[index] = addends_of(block, stages, index, channel);
            factors[index] = factors_of(block, stages, index, channel);
        }
        for (int index = 0; index < block->pixels->count; index++) {
            const Run copy = block->pixels->runs[index], *run = &copy;
            char *places[RUN_PIXELS];
            EACH (i) places[i] = PLACE(&block->out, i);
            Doubles values[RUN_PIXELS];
            load_run(values, &block->in, channel, run);
            if (truncate)
                EACH (i) values[i] = round_away(values[i] * vector_of(power_of_two(-truncate)));
            apply_stage(values, block, &stages[BS], BS, addends[BS], factors[BS], channel, run);
            apply_stage(values, block, &stages[BN], BN, addends[BN], factors[BN], channel, run);
            EACH (i) {
                Doubles result = round_and_offset(vector_fma(values[i], vector_of(scale), vector_of(offset)));
                result = clamp(result, ROUNDER + INT8_MIN, ROUNDER + INT8_MAX);
                vector_store_low_bytes(places[i], result);
            }
        }
    }
}
