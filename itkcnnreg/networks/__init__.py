"""Networks and the tensor operations around them."""
