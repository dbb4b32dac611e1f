"""`python -m tests.gpu.cuda_user UUID MIB [sms|busy|memory]`: a tenant that needs only the driver.

It prints `allocated` or `refused CODE`, and holds the memory until its input closes. With `sms` it prints
the number of multiprocessors in place of `allocated`. With `busy` it also keeps a kernel running. With
`memory` it prints the free and the total MiB, as CUDA tells them.
"""

import ctypes
import os
import sys
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p

MULTIPROCESSOR_COUNT = 16
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuMemAlloc_v2": [POINTER(c_ulonglong), c_size_t],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
# Spins for ten million cycles. A copy or a memset might not count as use of the multiprocessors.
SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin() {
    .reg .u64 %now, %end;
    .reg .pred %more;
    mov.u64 %end, %clock64;
    add.u64 %end, %end, 10000000;
again:
    mov.u64 %now, %clock64;
    setp.lt.u64 %more, %now, %end;
    @%more bra again;
    ret;
}
"""


class Refused(Exception):
    """Has the driver's code."""


class Card:
    def __init__(self, uuid):
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
        self._library = ctypes.CDLL("libcuda.so.1")
        self._device, context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self._device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        # As in a program that is linked to the driver, a preloaded library's function comes first.
        function = getattr(ctypes.CDLL(None), name, None) or getattr(self._library, name)
        function.argtypes = SIGNATURES[name]
        if code := function(*arguments):
            print(f"{name} failed with {code}", file=sys.stderr)
            raise Refused(code)

    def allocate(self, mib):
        if mib:
            self.call("cuMemAlloc_v2", byref(c_ulonglong()), mib * 2**20)

    def multiprocessors(self):
        count = c_int()
        self.call("cuDeviceGetAttribute", byref(count), MULTIPROCESSOR_COUNT, self._device)
        return count.value

    def memory(self):
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return f"{free.value >> 20} {total.value >> 20}"

    def kernel(self):
        module, function = c_void_p(), c_void_p()
        self.call("cuModuleLoadData", byref(module), SPIN)
        self.call("cuModuleGetFunction", byref(function), module, b"spin")
        return function

    def run(self, kernel):
        self.call("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 0, None, None, None)
        self.call("cuCtxSynchronize")


def main():
    match sys.argv[1:]:
        case [uuid, mib, *mode] if mib.isdecimal() and mode in ([], ["sms"], ["busy"], ["memory"]):
            pass
        case _:
            sys.exit(__doc__)
    kernel = None
    try:
        card = Card(uuid)
        card.allocate(int(mib))
        kernel = card.kernel() if mode == ["busy"] else None
        answer = {"sms": card.multiprocessors, "memory": card.memory}.get("".join(mode), lambda: "allocated")
        print(answer(), flush=True)
    except Refused as refusal:
        print(f"refused {refusal}", flush=True)
    reader = threading.Thread(target=sys.stdin.read, daemon=True)
    reader.start()
    while kernel and reader.is_alive():
        card.run(kernel)
    reader.join()


if __name__ == "__main__":
    main()
