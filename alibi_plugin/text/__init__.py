"""From files, however they were saved, to documents and token ids. Imports neither torch nor fairseq."""
