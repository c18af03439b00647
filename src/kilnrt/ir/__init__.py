"""The one IR: a `torch.fx` graph of functional ATen, with origins and weight recipes."""
