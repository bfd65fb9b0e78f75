"""AWQ and GPTQ: `qweight`, with `scales` and `qzeros` for each group of inputs."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from mmcore.checkpoint.quantised.unpacking import covering, unpack_columns, unpack_rows, within
from mmcore.checkpoint.quantised.weight import QuantisedWeight, Region
from mmcore.checkpoint.sources import Shape
from mmcore_kernels.quantised import QuantisedData

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


class QWeight(QuantisedWeight):
    """GPTQ packs a word with inputs, and AWQ with outputs. Both pack their zeros with outputs."""

    has_spare_bias = True

    def _named(self, name: str) -> str:
        return self.name.removesuffix("weight") + name

    def _names(self) -> Iterable[str]:
        return map(self._named, ("qweight", "scales", "qzeros", "g_idx"))

    def _matrix_shape(self, name: str) -> Shape:
        if len(shape := self._tensor(self._named(name)).shape) != 2 or not all(shape):
            raise self._misfit(self._named(name))
        return shape

    @property
    def _is_awq(self) -> bool:
        return self._matrix_shape("qweight")[1] != self._matrix_shape("scales")[1]

    def _per_word(self, name: str, bits: int) -> int:
        return self.source.dtypes[self._tensor(self._named(name)).name].itemsize * 8 // bits

    @property
    def _bits(self) -> int:
        """One checkpoint may have layers of both widths."""
        outputs, qweight = self._matrix_shape("scales")[1], self._matrix_shape("qweight")
        if self._is_awq:
            if qweight[1] * 8 != outputs or self._per_word("qweight", 4) != 8:
                raise self._misfit(self._named("qweight"))
            return 4
        words = self._matrix_shape("qzeros")[1]
        for bits in sorted((4, 8), key=lambda bits: bits != self.published.bits):
            if words == -(-outputs // self._per_word("qzeros", bits)):
                return bits
        raise self._misfit(self._named("qzeros"))

    @property
    def shape(self) -> Shape:
        outputs, words = self._matrix_shape("scales")[1], self._matrix_shape("qweight")[0]
        per_word, index = self._per_word("qweight", self._bits), self._named("g_idx")
        if self._is_awq:
            return outputs, words
        if not self._has(index):
            return outputs, words * per_word
        inputs = self._tensor(index).shape
        if len(inputs) != 1 or -(-inputs[0] // per_word) != words:
            raise self._misfit(index)
        return outputs, inputs[0]

    def read(self, region: Region) -> QuantisedData:
        rows, columns, bits = region.rows, region.columns, self._bits
        qweight, scales = self._tensor(self._named("qweight")), self._tensor(self._named("scales"))
        groups, used = self._groups(scales.name, scales.shape[0], columns, self._named("g_idx"))
        if self._is_awq:
            codes = self._packed_outputs("qweight", columns, rows)
        else:
            per_word = self._per_word("qweight", bits)
            words = qweight.read(covering(columns, per_word), rows)
            codes = unpack_columns(words.T, bits)[:, within(columns, per_word)]
        zeros: Tensor | int = 1 << bits - 1
        if self._has(qzeros := self._named("qzeros")) or self.published.has_zeros:
            words_wide = -(-scales.shape[1] // self._per_word("qzeros", bits))
            self._tensor(qzeros, (scales.shape[0], words_wide))
            zeros = self._packed_outputs("qzeros", used, rows)
            if not self._is_awq:  # a zero of 0 is stored as the largest code
                zeros = (zeros + self.published.zero_offset) & (1 << bits) - 1
                # Some symmetric checkpoints store 8 and claim the format that stores 7.
                if self.published.symmetric and zeros.numel() and zeros.min() == zeros.max():
                    zeros = 1 << bits - 1
        own_scales = scales.read_floats(used, rows).T.contiguous()
        return QuantisedData("uint4" if bits == 4 else "uint8", codes, own_scales, groups, zeros)

    def _packed_outputs(self, name: str, leading: range, outputs: range) -> Tensor:
        """[outputs, leading], from a tensor whose second axis holds words of outputs."""
        per_word = self._per_word(name, self._bits)
        words = self._tensor(self._named(name)).read(leading, covering(outputs, per_word))
        codes = unpack_rows(words.T, self._bits, _AWQ_ORDER if self._is_awq else None)
        return codes[within(outputs, per_word)]
