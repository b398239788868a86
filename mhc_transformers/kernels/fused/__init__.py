"""The Triton kernels. Importing any module here imports Triton."""
