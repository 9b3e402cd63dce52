/* BS, BN and the converter to int8, for any instruction set with a fused multiply-add.
 *
 * No value in these units needs more than 49 bits, so doubles hold them all exactly, and a shift is a multiplication.
 * The includer supplies TARGET, LANES, the type Doubles and the vector_ functions.
 */
#include "blocks.h"
#include "numbers.h"

#define EACH(index) UNROLLED (int index = 0; index < PIXEL_GROUP; index++)

/* A number added to this is rounded to a whole one, which is then found in the low bits. */
#define ROUNDER 0x1.8p52
/* This factor moves a tie away from zero, and is too close to one to move any other 49-bit number across a tie. */
#define TIE_BREAKER (1 + 0x1p-51)
/* This one fits in a double together with a 16-bit scale. It serves for products below 2^37, which all are that give
 * an int8 after a shift of up to 29. */
#define CONVERTER_TIE_BREAKER (1 + 0x1p-37)
#define USUAL_CONVERTER_SHIFT 29

TARGET INLINE Doubles round_and_offset(Doubles value) {
    return vector_fma(value, vector_of(TIE_BREAKER), vector_of(ROUNDER));
}

TARGET INLINE Doubles round_away(Doubles value) { return round_and_offset(value) - vector_of(ROUNDER); }

TARGET INLINE Doubles clamp(Doubles value, double low, double high) {
    return vector_min(vector_max(value, vector_of(low)), vector_of(high));
}

TARGET INLINE void load_group(Doubles *values, const Stream *stream, int channel, int pixel) {
    const char *start = stream->channels[channel];
    const ptrdiff_t *offsets = stream->pixels + pixel;
    if (stream->type == INT32)
        EACH (i) values[i] = vector_from_int32(start + offsets[i]);
    else if (stream->type == INT8)
        EACH (i) values[i] = vector_from_int8(start + offsets[i]);
    else
        EACH (i) values[i] = vector_from_int16(start + offsets[i]);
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
                               Doubles factor, int channel, int pixel) {
    Doubles operands[PIXEL_GROUP];
    if (!stage->present) return;
    if (stage->alu_kind == PER_ELEMENT) {
        load_group(operands, &block->streams[ALU_OPERAND(index)], channel, pixel);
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
        load_group(operands, &block->streams[MUL_OPERAND(index)], channel, pixel);
        EACH (i) operands[i] *= factor;
        apply_multiplier(values, stage, operands);
    } else if (stage->multiplies) {
        EACH (i) operands[i] = factor;
        apply_multiplier(values, stage, operands);
    }
    EACH (i) values[i] = clamp(values[i], stage->relu ? 0 : INT32_MIN, INT32_MAX);
}

TARGET static void finish_in_steps(const Block *block, const Stage stages[2]) {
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
        char *out = block->out.channels[channel];
        for (int pixel = 0; pixel < block->pixels; pixel += PIXEL_GROUP) {
            Doubles values[PIXEL_GROUP];
            load_group(values, &block->in, channel, pixel);
            if (truncate)
                EACH (i) values[i] = round_away(values[i] * vector_of(power_of_two(-truncate)));
            apply_stage(values, block, &stages[BS], BS, addends[BS], factors[BS], channel, pixel);
            apply_stage(values, block, &stages[BN], BN, addends[BN], factors[BN], channel, pixel);
            EACH (i) {
                Doubles result = round_and_offset(vector_fma(values[i], vector_of(scale), vector_of(offset)));
                result = clamp(result, ROUNDER + INT8_MIN, ROUNDER + INT8_MAX);
                vector_store_low_bytes(out + block->out.pixels[pixel + i], result);
            }
        }
    }
}

/* For a usual layer, the output for what BS, with any residual, makes. */
static int64_t output_for(const Sdp *sdp, int64_t value) {
    const Unit *bn = &sdp->units[BN];
    if (sdp->units[BS].relu) value = MAX(value, 0);
    if (sdp->operands[ALU_OPERAND(BN)].kind == NUMBER) {
        int64_t limit = shift_left(sdp->operands[ALU_OPERAND(BN)].number, bn->alu_shift);
        value = bn->alu == MAXIMUM ? MAX(value, limit) : MIN(value, limit);
    }
    return convert(bn->relu ? MAX(value, 0) : value, &sdp->converter, 8);
}

/* Most layers add a bias and scale in BS, and at most clip or add a residual in BN. Then no limit needs a step of its
 * own: the converter is monotonic, so the last limits move to its output, and those before a residual cannot be seen.
 */
static int is_usual(const Block *block, const Stage stages[2]) {
    const Sdp *sdp = block->sdp;
    const Stage *bs = &stages[BS], *bn = &stages[BN];
    if (block->truncate || sdp->converter.shift > USUAL_CONVERTER_SHIFT || bs->prelu || bn->multiplies) return 0;
    if (bs->alu_kind == PER_ELEMENT || bs->mul_kind == PER_ELEMENT || (bs->alu_kind != ABSENT && bs->alu != SUM))
        return 0;
    if (bn->alu_kind == ABSENT || (bn->alu_kind == NUMBER && bn->alu != SUM)) return 1;
    if (bn->alu_kind != PER_ELEMENT || bn->alu != SUM || bs->relu) return 0;
    if (block->streams[ALU_OPERAND(BN)].type != INT8 || sdp->units[BN].alu_shift > 23) return 0;
    int64_t reach = (int64_t)128 << sdp->units[BN].alu_shift;
    return output_for(sdp, INT32_MAX - reach) == output_for(sdp, INT32_MAX) &&
           output_for(sdp, INT32_MIN + reach) == output_for(sdp, INT32_MIN);
}

TARGET INLINE void finish_usual(const Block *block, const Stage stages[2], const int has_residual) {
    const Sdp *sdp = block->sdp;
    const Stream *residual = &block->streams[ALU_OPERAND(BN)];
    const int64_t ends[2] = {output_for(sdp, INT32_MIN), output_for(sdp, INT32_MAX)};
    const double low = ROUNDER + (double)MIN(ends[0], ends[1]), high = ROUNDER + (double)MAX(ends[0], ends[1]);
    const Doubles offset = vector_of(ROUNDER + (double)sdp->converter.offset), weight = vector_of(stages[BN].left);
    const Doubles scale =
        vector_of((double)sdp->converter.scale * power_of_two(-sdp->converter.shift) * CONVERTER_TIE_BREAKER);
    const int pixels = block->pixels;
    for (int channel = 0; channel < block->channels; channel += LANES) {
        Doubles factor = vector_of(1), addend = vector_of(0);
        if (stages[BS].present) factor = factors_of(block, stages, BS, channel);
        if (stages[BS].alu_kind != ABSENT) addend = addends_of(block, stages, BS, channel) * factor;
        const char *others = has_residual ? residual->channels[channel] : NULL;
        char *out = block->out.channels[channel];
        for (int pixel = 0; pixel < pixels; pixel += PIXEL_GROUP) {
            Doubles values[PIXEL_GROUP];
            load_group(values, &block->in, channel, pixel);
            EACH (i) {
                values[i] = round_and_offset(vector_fma(values[i], factor, addend));
                if (has_residual)
                    values[i] = vector_fma(vector_from_int8(others + residual->pixels[pixel + i]), weight, values[i]);
                values[i] = clamp(vector_fma(values[i] - offset, scale, vector_of(ROUNDER)), low, high);
            }
            EACH (i) vector_store_low_bytes(out + block->out.pixels[pixel + i], values[i]);
        }
    }
}

TARGET static void finish_int8(const Block *block) {
    const Stage stages[2] = {stage_of(block->sdp, BS), stage_of(block->sdp, BN)};
    if (!is_usual(block, stages))
        finish_in_steps(block, stages);
    else if (stages[BN].alu_kind != PER_ELEMENT)
        finish_usual(block, stages, 0);
    else
        finish_usual(block, stages, 1);
}
