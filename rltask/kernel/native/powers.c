/* Powers that have the same bits on every machine, as the C library's do not. */
#include "tree.h"

static inline uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, 8);
    return bits;
}

static inline double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, 8);
    return value;
}

static ALWAYS_INLINE void raise_each(const double *values, double exponent, double *restrict powers,
                                     int64_t n) {
    static const double ln2 = 0.6931471805599453, rounder = 0x1.8p52;
    static const double odd[] = {1, 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13};
    static const double taylor[] = {1,        1,        1. / 2,    1. / 6,     1. / 24,
                                    1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880};
    const uint64_t root = UINT64_C(0x3FE6A09E667F3BCD); /* The square root of a half. */
    for (int64_t i = 0; i < n; i++) {
        const uint64_t bits = bits_of(values[i] * 0x1p64) + (bits_of(1) - root);
        const double whole = from_bits(bits >> 52 | bits_of(0x1p52)) - (0x1p52 + 1023 + 64);
        const double m = from_bits((bits << 12 >> 12) + root), s = (m - 1) / (m + 1);
        double sum = odd[6];
        for (int j = 5; j >= 0; j--) sum = add_product(odd[j], sum, s * s);
        const double log = exponent * add_product(whole, sum, s * (2 / ln2));
        powers[i] = log > -1021 ? log : -1021;
    }
    for (int64_t i = 0; i < n; i++) {
        const double rounded = powers[i] + rounder, t = (powers[i] - (rounded - rounder)) * ln2;
        double sum = taylor[9];
        for (int j = 8; j >= 0; j--) sum = add_product(taylor[j], sum, t);
        const uint64_t is_positive = -(bits_of(values[i]) << 1 != 0 ? UINT64_C(1) : 0);
        powers[i] = sum * from_bits((bits_of(rounded) + 1023) << 52 & is_positive);
    }
}

#ifdef WITH_AVX2
WITH_AVX2 static void raise_fours(const double *values, double exponent, double *powers,
                                  int64_t n) {
    raise_each(values, exponent, powers, n);
}
#endif

static void raise_twos(const double *values, double exponent, double *powers, int64_t n) {
    raise_each(values, exponent, powers, n);
}

void raise_all(const double *values, double exponent, double *powers, int64_t n) {
    if (exponent == 1) memcpy(powers, values, (size_t)n * 8);
    else BEST(raise_twos, raise_fours)(values, exponent, powers, n);
}
