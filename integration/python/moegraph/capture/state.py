import inspect, torch


def _flat(v, out, path, d=0):
    out.append(
        (
            path,
            v,
            (v.data_ptr(), v.dtype, v.shape, v.stride()) if isinstance(v, torch.Tensor) else None,
        )
    )
    if isinstance(v, dict):
        for k, x in v.items():
            _flat(x, out, (path, k))
    elif isinstance(v, (list, tuple)):
        for k, x in enumerate(v):
            _flat(x, out, (path, k))


class State:
    def __init__(s):
        s.o = []
        s.a = []

    def watch_object(s, o, ignore=()):
        s.o.append((o, set(ignore)))

    def watch_attribute(s, o, n):
        s.a.append((o, n))

    def _now(s):
        out = []
        for o, ig in s.o:
            out.append(("class", type(o), None))
            for k, v in vars(o).items():
                if k not in ig:
                    _flat(v, out, k)
        for o, n in s.a:
            out.append((n, inspect.getattr_static(o, n, None), None))
        return out

    def seal(s):
        s.v = s._now()

    def change(s):
        n = s._now()
        for a, b in zip(s.v, n):
            if (
                a[0] != b[0]
                or a[2] != b[2]
                or not (a[1] is b[1] or (type(a[1]) in (int, float, str) and a[1] == b[1]))
            ):
                return str(a[0])
        return "" if len(n) == len(s.v) else "len"

    def holds(s):
        return not s.change()
