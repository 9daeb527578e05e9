"""Networks and tensor operations. Modules take and return batched tensors."""
