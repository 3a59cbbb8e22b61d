# scikit-learn's 8×8 digits, with one-hot targets.
source: digits
standardise: true
