"""In-context retrieval: does a network favour early or late items?"""
