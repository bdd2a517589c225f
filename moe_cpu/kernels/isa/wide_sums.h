/* For ISAs whose dot4 adds straight into 32 bits: every format has the same mode. */
enum { DOT_MODES = 1 };
OP int dot_mode(int zero, int largest, int length) { return 0; }
OP int dot_centre(int mode, int zero, int length) { return 0; }
OP int dot_is_biased(int mode) { return 1; }
OP int dot_opposes(int mode) { return 0; }
OP words dot_begin(int mode, uint32_t bias, uint32_t pair_bias) { return splat_word(bias); }
OP words dot_quarter(words sum, uint32_t bias) { return shift_signed(sum, 2) + bias; }
OP words dot_end(int mode, words sum, uint32_t bias) { return sum; }
