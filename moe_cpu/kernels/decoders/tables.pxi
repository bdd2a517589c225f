# Code books, filled from the gguf package when the module is imported.
from moe_cpu.kernels import codebooks

cdef uint8_t IQ4_CODES[16]
cdef uint8_t FP4_CODES[16]
cdef uint8_t IQ2_CODES[64]
cdef uint8_t IQ3_XXS_CODES[16]
cdef uint8_t IQ3_S_CODES[16]
cdef uint8_t PARITY[16]

IQ4_CODES = [(value & 0xFF) ^ SIGN_FLIP for value in codebooks.values("IQ4_NL")]
FP4_CODES = [value + 12 for value in codebooks.values("MXFP4")]
IQ2_CODES = codebooks.by_sign_bit(codebooks.signed_codes("IQ2_XXS", 4))
IQ3_XXS_CODES = codebooks.signed_codes("IQ3_XXS", 8)
IQ3_S_CODES = codebooks.signed_codes("IQ3_S", 8)
PARITY = [bin(nibble).count("1") % 2 << 7 for nibble in range(16)]

cdef enum:
    WORDS_256 = 128 // LANES  # that hold 256 entries. Grids are vectors for their alignment.

cdef words IQ1_GRID[8 * WORDS_256]
cdef words IQ2_XXS_GRID[WORDS_256]
cdef words IQ2_XS_GRID[2 * WORDS_256]
cdef words IQ2_S_GRID[4 * WORDS_256]
cdef words IQ3_XXS_GRID[WORDS_256]
cdef words IQ3_S_GRID[2 * WORDS_256]


cdef void fill_grid(words* grid, str type_name):
    for index, entry in enumerate(codebooks.grid(type_name)):
        (<uint16_t*>grid)[index] = entry


fill_grid(IQ1_GRID, "IQ1_S")
fill_grid(IQ2_XXS_GRID, "IQ2_XXS")
fill_grid(IQ2_XS_GRID, "IQ2_XS")
fill_grid(IQ2_S_GRID, "IQ2_S")
fill_grid(IQ3_XXS_GRID, "IQ3_XXS")
fill_grid(IQ3_S_GRID, "IQ3_S")
