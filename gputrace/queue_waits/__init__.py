"""Which item of a standard queue a call was for, and how long that item waited."""
