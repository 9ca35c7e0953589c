"""The README's exercise: Adam with Nesterov's momentum, whose update looks one step ahead."""

EDITS = {
    "spec.py": {"update = m / (1": "update = (beta1 * m + (1 - beta1) * grad) / (1"},
    "mine.py": {"decay - m / (": "decay - (m * beta1 + g * rest1) / ("},
}
