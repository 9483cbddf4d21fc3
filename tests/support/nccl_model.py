"""Gives a forked CPU rank the habits of CUDA and NCCL, as torch's source describes them. It is no GPU.

- Backward runs on a thread that Python has not started.
- From `run_ahead` to `synchronize`, a collective returns at once with its output unfinished, and a stream
  runs it later, on copies. CPU arithmetic cannot wait for that, so only a doomed step may run ahead.
- A dead peer raises nothing. Collectives that differ hang, or finish with no error.
- Aborting a group releases its own collectives, and then waits for the stream.
"""

import _thread
import collections
import concurrent.futures
import math
import queue
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from keepstep import _adapter
from keepstep._distributed import mailbox
from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.operators import OPERATORS, argument_names
from keepstep._step import window


class Device:
    def __init__(self, finishes_mismatches=False):
        self.is_stalled = False  # set it to keep the stream from starting anything
        self.on_issue = lambda operator: None
        self.deferred = 0
        self._finishes_mismatches, self._is_ahead = finishes_mismatches, False
        self._stream, self._aborted, self._numbers = queue.Queue(), set(), collections.Counter()
        self._library = torch.library.Library("c10d", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            for name in OPERATORS.keys() - {"send", "recv_"}:
                self._library.impl(name, self._kernel(name), "CPU")
        groups.is_asynchronous, groups._gloo_backend = lambda _: True, lambda _: None
        groups.wait_for_device = window.wait_for_device = _adapter.wait_for_device = self.synchronize
        dist.ProcessGroup.abort = lambda group: self._abort(group)
        _move_backward_to_another_thread()

    def run_ahead(self):
        if not hasattr(self, "_store"):
            self._store = mailbox._connect(groups.default_store())
            self._waiter = concurrent.futures.ThreadPoolExecutor(1)
            threading.Thread(target=self._run_stream, daemon=True).start()
        self._is_ahead = True

    def synchronize(self, *_):
        self._stream.join()
        self._is_ahead = False

    def _abort(self, group):
        self._aborted.add(group.group_name)
        self._stream.join()

    def _kernel(self, name):
        operator, at = getattr(torch.ops.c10d, name).default, argument_names(name).index("process_group")
        as_on_cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)  # which reaches gloo all the same

        def launch(*arguments):
            return operator._handle.redispatch_boxed(as_on_cuda, *arguments)

        def kernel(*arguments):
            group = dist.ProcessGroup.unbox(arguments[at])
            if group.group_name in self._aborted:
                raise dist.DistBackendError("NCCL communicator was aborted")
            self.on_issue(name)
            if not self._is_ahead:
                return launch(*arguments)
            copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), arguments[:at])
            shapes = [(each.numel(), each.dtype) for each in tree_leaves(copies)]
            shapes += [each for each in arguments[at:] if type(each) is int]  # such as the root
            self._stream.put((group, f"{name} {shapes}", lambda: launch(*copies, *arguments[at:])))
            self.deferred += 1
            if name == "barrier":
                self._stream.join()
            for output in tree_leaves(arguments[0]):
                output.data.fill_(math.nan if output.is_floating_point() else 0)
            (future := torch.futures.Future()).set_result(tree_leaves(arguments[0]))
            work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
            return work if len(operator._schema.returns) == 1 else (arguments[0], work)

        return kernel

    def _run_stream(self):
        while True:
            group, signature, launch = self._stream.get()
            while not (group.group_name in self._aborted or self._try(group, signature, launch)):
                time.sleep(0.003)
            self._numbers[group.group_name] += 1
            self._stream.task_done()

    def _try(self, group, signature, launch):
        """Whether the collective has finished, which takes all members."""
        members = dist.get_process_group_ranks(group)
        keys = [f"model/{group.group_name}/{self._numbers[group.group_name]}/{rank}" for rank in members]
        try:
            if self.is_stalled:
                return False
            self._store.set(keys[group.rank()], signature)
            if not self._store.check(keys):
                return False
            if len(set(self._store.multi_get(keys))) > 1:
                return self._finishes_mismatches
            result = launch()
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            waiting = self._waiter.submit(work.wait)
            while group.group_name not in self._aborted:
                if concurrent.futures.wait([waiting], 0.003).done:
                    return waiting.result()
            return False
        except RuntimeError:  # a peer has died
            return False


def _move_backward_to_another_thread():
    run, calls, threads = torch.autograd.graph._engine_run_backward, queue.SimpleQueue(), set()

    def serve_one(future, *arguments, **options):
        try:
            future.set_result(run(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    def serve():
        threads.add(threading.get_ident())
        while True:
            calls.get()()

    def _engine_run_backward(*arguments, **options):
        if threading.get_ident() in threads:
            return run(*arguments, **options)
        future = concurrent.futures.Future()
        calls.put(lambda: serve_one(future, *arguments, **options))
        return future.result()

    _thread.start_new_thread(serve, ())
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = _engine_run_backward
