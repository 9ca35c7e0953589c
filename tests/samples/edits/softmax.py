"""The README's exercise: log-softmax and its gradient."""

EDITS = {
    "spec.py": {
        "Sharding, last_place,": "Sharding, cancelling,",
        "torch.softmax(x, dim)": "torch.log_softmax(x, dim)",
        "bound=last_place": "bound=cancelling(lambda c: c.reference.abs() + 1)",
    },
    "mine.py": {"y = powers / total": "y = shifted - pypto.log(total)"},
    "mine_backward.py": {
        "y * (upstream - pypto.sum(y * upstream, -1, True))": "upstream - y * pypto.sum(upstream, -1, True)"
    },
}
