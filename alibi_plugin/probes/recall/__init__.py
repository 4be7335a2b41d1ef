"""Key-value recall: trained at one length, and tested at longer ones."""
