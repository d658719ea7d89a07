"""Unpacks the tensors of a quantised module, in whichever format, to a `QuantisedMatrix`."""
