"""JIT compilation and SIMD intrinsics: all use of numba and LLVM internals."""
