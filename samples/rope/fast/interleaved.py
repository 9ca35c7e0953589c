"""The other pairing, of each even column with the next. A view cannot skip columns, so the head is transposed."""

import pypto


def turn_neighbours(head: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor, whole: bool) -> pypto.Tensor:
    """Transposed, a pair is two rows that follow each other, and so the two halves of a row that is twice as long."""
    (tokens, pairs), valid, tile = cos.shape, cos.valid_shape[0], pypto.get_vec_tile_shapes()
    if not whole:  # a tail's padding ends up inside the rows, so it is made zero and counted as real
        head = head * 1.0  # fillpad cannot take a slice of a wider tile
        head, cos, sin = [pypto.fillpad(part, "constant", 0.0) for part in (head, cos, sin)]
    head, cos, sin = [pypto.transpose(part, 0, 1) for part in (head, cos, sin)]
    pypto.set_vec_tile_shapes(2 * pairs, 2 * tokens)
    both = pypto.reshape(head, [pairs, 2 * tokens])
    a, b = both[:, :tokens], both[:, tokens:]
    both = pypto.concat([a * cos - b * sin, b * cos + a * sin], -1) * 1.0  # a bare concat is reshaped through memory
    head = pypto.transpose(pypto.reshape(both, [2 * pairs, tokens]), 0, 1)
    pypto.set_vec_tile_shapes(*tile)
    if whole:
        return head
    # A product takes its first operand's valid shape. Given to the reshape, that shape would repack the elements.
    return pypto.full([tokens, 2 * pairs], 1.0, pypto.DT_FP32, valid_shape=[valid, 2 * pairs]) * head
