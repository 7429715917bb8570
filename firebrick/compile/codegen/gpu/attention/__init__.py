"""Attention that holds one tile of scores at a time, in registers (after Dao, FlashAttention-2)."""
