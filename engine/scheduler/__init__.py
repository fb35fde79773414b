"""Which tokens each step computes, and whose KV memory they use. No tensor work."""
