# Code books, filled from the gguf package when the module is imported.
from moe_cpu.kernels import codebooks

cdef uint8_t IQ4_CODES[16]
cdef uint8_t FP4_CODES[16]
cdef uint8_t IQ1_CODES[16]
cdef uint8_t IQ2_CODES[16]
cdef uint8_t IQ3_XXS_CODES[16]
cdef uint8_t IQ3_S_CODES[16]
cdef uint8_t PARITY[16]
cdef uint32_t IQ1_GRID[2048]
cdef uint32_t IQ2_XXS_GRID[256]
cdef uint32_t IQ2_XS_GRID[512]
cdef uint32_t IQ2_S_GRID[1024]
cdef uint32_t IQ3_XXS_GRID[256]
cdef uint32_t IQ3_S_GRID[512]

IQ4_CODES = [(value & 0xFF) ^ SIGN_FLIP for value in codebooks.values("IQ4_NL")]
FP4_CODES = [value + 12 for value in codebooks.values("MXFP4")]
IQ1_CODES = [10 + 8 * (index % 4 - 1) - 2 * (index // 4 % 2) for index in range(16)]
IQ2_CODES = codebooks.signed_codes("IQ2_XXS", 4)
IQ3_XXS_CODES = codebooks.signed_codes("IQ3_XXS", 8)
IQ3_S_CODES = codebooks.signed_codes("IQ3_S", 8)
PARITY = [bin(nibble).count("1") % 2 << 7 for nibble in range(16)]
IQ1_GRID = codebooks.grid("IQ1_S")
IQ2_XXS_GRID = codebooks.grid("IQ2_XXS")
IQ2_XS_GRID = codebooks.grid("IQ2_XS")
IQ2_S_GRID = codebooks.grid("IQ2_S")
IQ3_XXS_GRID = codebooks.grid("IQ3_XXS")
IQ3_S_GRID = codebooks.grid("IQ3_S")
