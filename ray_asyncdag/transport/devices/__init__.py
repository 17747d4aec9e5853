"""Tensors that go from device to device: one protocol over several thin transports.

Every transfer is first announced in an ordinary message, after all that can fail has been done, and
then carried out in the Plan's one order. So both ends always agree on whether there is a transfer
and on its size, and a failure before it is an ordinary failure of that execution.
"""
