name: entropy
