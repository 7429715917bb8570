"""`torch.compile(model, backend="firebrick")`. A graph of dynamo's passes through these files.

interface     what the graph takes and gives, and which results are views of others
tracing       its forward and backward passes, as one graph of Firebrick's primitives
splitting     that graph as two
building      each of them as native code
execution     a run of that code on torch's tensors
checking      the comparison with eager
specialised   all of the above for some sizes, as a node of autograd's
compiled      the choice of sizes, and the way back to eager
"""
