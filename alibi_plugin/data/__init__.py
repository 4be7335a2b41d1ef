"""From documents to a binarized corpus that stock fairseq reads: sources → spool → hold-out → binarizing.

`--help` and the tokenizing workers import this package, so it must not load torch or fairseq by itself.
"""
