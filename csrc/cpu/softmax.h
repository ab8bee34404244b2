// What the softmaxes of attention and of the loss share.

// e^x for x ≤ 0; NaN stays NaN. A weight below e^−64 is lost in any sum, and counts as 0 so that its products are
// not subnormal, which is slow.
M2A_INLINE Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
#if M2A_PAIRS
  // The relative error is 1e-4, and the weight is about to be rounded to bf16, by up to 4e-3.
  const Vec r = x - twos * 0.693147181f;
  const Vec series = ((r * 0.165179759f + 0.504130378f) * r + 1.00019584f) * r + 1.0f;
#else
  // The polynomial of this degree with the least relative error for |r| ≤ ln 2 / 2: 9e-8.
  const Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  const Vec high = (r * 0.00829022937f + 0.0418983884f) * r + 0.166676402f;
  const Vec series = ((high * r + 0.499991447f) * r + 0.999999702f) * r + 1.0f;
#endif
  return x < -64.0f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

M2A_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
