"""Writes a cell's inputs as JavaScript, which runs before it.

The statement needs nothing from the prelude, so it also works in the guest of an older snapshot.
js/src/isolate/inputs.js writes the same text, since running it costs gas.
"""

from collections.abc import Mapping
from typing import Any

from sandroom.api.inputs import cannot_cross
from sandroom.api.tagged import TAG
from sandroom.walls.isolate import values

_REVIVER = (
    ",(_,v)=>{const[k,c]=v?.$sandroom??[];"
    'return k=="bigint"?c[0]=="-"?-BigInt("0x"+c.slice(1)):BigInt("0x"+c)'
    ':k=="bytes"?Uint8Array.fromBase64?.(c)??new Uint8Array(Buffer.from(c,"base64"))'
    ':k=="number"?new Float64Array(BigUint64Array.of(BigInt("0x"+c)).buffer)[0]'
    ':k=="entries"?Object.fromEntries(c):v}'
)


def declaration(inputs: Mapping[str, Any]) -> str:
    """Gives a statement that declares the inputs, whose names the caller has checked."""
    encoded = []
    for name, value in inputs.items():
        try:
            encoded.append(values.encode(value))
        except (TypeError, ValueError) as error:
            raise cannot_cross(name, error) from None
    text = values.dumps(encoded).decode()
    # The cell runner would take "//# sourceURL=" in a string for the code's name.
    literal = values.dumps(text).decode().replace("//#", "//\\#")
    return f"var[{','.join(inputs)}]=JSON.parse({literal}{_REVIVER if TAG in text else ''})"
