"""What the traces of all kernel profilers share: their events as columns, and the records made from them."""
