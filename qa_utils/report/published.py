"""The figures that the two reports give, in rows named after the result folders of the reproduction chains."""

ABSENT = "–"

# The first report's Table 2. For each result folder: its label, dev EM / F1 and test EM / F1.
ROUTED = {
    "baseline": ("Baseline", "34.55 / 50.28", ABSENT),
    "bt": ("Back-translation (BT)", "32.46 / 47.45", ABSENT),
    "rs": ("Random swap (RS)", "35.08 / 50.11", ABSENT),
    "sr": ("Synonym replacement (SR)", "34.03 / 49.21", ABSENT),
    "rol": ("Reduced output length (ROL)", "34.82 / 50.92", ABSENT),
    "moe": ("Mixture of experts", "37.17 / 52.44", "42.94 / 59.82"),
    "moe_rol": ("Mixture of experts (ROL)", "38.73 / 54.19", "43.85 / 61.90"),
    "moe_rs_rol": ("Mixture of experts (RS, ROL)", "38.22 / 54.27", ABSENT),
    "moe_sr_rol": ("Mixture of experts (SR, ROL)", "39.27 / 53.75", ABSENT),
    "moe_generalist_rol": ("Mixture of experts (with generalist, ROL)", "39.01 / 55.13", "43.88 / 61.93"),
    "icl": ("In-context learning", "17.28 / 39.94", ABSENT),
    "icl_sr": ("In-context learning (SR)", "18.48 / 38.79", ABSENT),
}

DOMAINS = {"duorc": "DuoRC", "race": "RACE", "relation_extraction": "RE"}
# Table 3. For each generalist's result folder: its dev EM / F1 on each of DOMAINS, then each expert's on its domain.
BY_DOMAIN = {
    "baseline": (
        ("30.16 / 40.84", "18.75 / 35.26", "54.69 / 74.60"),
        ("35.71 / 46.42", "21.09 / 36.06", "54.69 / 74.76"),
    ),
    "rs": (
        ("28.57 / 38.34", "19.53 / 35.54", "57.03 / 76.27"),
        ("35.71 / 45.07", "22.66 / 37.82", "59.38 / 78.24"),
    ),
    "sr": (
        ("27.78 / 37.66", "17.19 / 33.18", "57.03 / 76.62"),
        ("37.30 / 46.64", "18.75 / 37.55", "58.59 / 78.53"),
    ),
    "rol": (
        ("33.33 / 44.34", "21.09 / 36.46", "50.00 / 71.85"),
        ("37.30 / 47.16", "22.66 / 38.34", "60.94 / 78.64"),
    ),
}

# Table 4.
GATE_ACCURACY = {"dev": "98.43", "test": "99.45"}

# The second report's table, laid out like ROUTED. The report itself prints F1 before EM in its test columns.
BLENDED = {
    "single": ("Baseline", "31.85 / 46.94", ABSENT),
    "equal_weights": ("Mixture with equal weights", "33.25 / 49.60", "40.80 / 58.90"),
    "mlp": ("Mixture with a trained MLP", "34.35 / 50.65", ABSENT),
    "mlp_tuned": ("MLP mixture with grid search", "34.55 / 50.95", "40.94 / 59.08"),
}
# For each result folder: the report's training time, and the path prefixes of the models that the row needs.
BLENDED_TIMES = {
    "single": ("2h 30m", ("models/default/generalist",)),
    "equal_weights": ("10h 30m", ("models/default/generalist", "models/default/experts/")),
    "mlp": ("11h 45m", ("models/default/",)),
    "mlp_tuned": ("12h 15m", ("models/grid/", "models/tuned/")),
}
