"""From text, however it was saved, to a binarized corpus that stock fairseq reads.

sources → documents → decoding → spool → tokenizing → binarizing, run by `prepare`.
Tokenizing workers import this package, so it must not load torch or fairseq by itself.
"""
