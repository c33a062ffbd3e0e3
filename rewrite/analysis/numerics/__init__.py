"""Which tensors half precision would harm."""
