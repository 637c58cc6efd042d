import base64
import pickle

from tensorrt_llm.worker import device_ids


class WorkerExtension:
    def update_weights(self, ipc_handles=None):
        if ipc_handles is None:
            self.finish_refit()
            return
        own = device_ids(self.device_id + 1)[-1]
        if own not in ipc_handles:
            raise ValueError(f"Device UUID {own} not found in ipc_handles")
        handles = pickle.loads(base64.b64decode(ipc_handles[own]))
        # The real worker accepts only CUDA handles.
        expected_function = "rebuild_cuda_tensor" if self.device.type == "cuda" else "rebuild_cpu_tensor"
        assert type(handles) is list and all(rebuild.__name__ == expected_function for _, (rebuild, _) in handles)
        weights = {}
        for name, (rebuild, arguments) in handles:
            # The seventh argument of a CUDA handle is the device index.
            weights[name] = rebuild(*(self.device_id if place == 6 else one for place, one in enumerate(arguments)))
        self.load_bucket_of_weights(weights)
