"""TARN, the Temporal Attentive Relation Network (Bishay et al., 2019). Equation numbers refer to that paper."""
