// Calls a pipeline that Halide compiled ahead of time on the caller's device arrays, in the caller's CUDA context.
#include <cstdio>

#include "HalideRuntimeCuda.h"
#include "pipeline.h"

static void* callers_context;

// Halide would make a context of its own, where neither our arrays nor our timer's events exist.
extern "C" int halide_cuda_acquire_context(void*, void** context, bool) {
    *context = callers_context;
    return 0;
}

extern "C" int halide_cuda_release_context(void*) { return 0; }

// There is an address for each input and then each output. They are dense, with the shapes that were estimated.
extern "C" int call(void* context, const uint64_t* addresses) {
    constexpr int most_buffers = 8, most_axes = 8;
    callers_context = context;
    halide_set_error_handler([](void*, const char* message) { fputs(message, stderr); });
    halide_reuse_device_allocations(nullptr, true);  // or each call would wait for cuMemFree

    const halide_filter_metadata_t* about = pipeline_metadata();
    halide_buffer_t buffers[most_buffers] = {};
    halide_dimension_t axes[most_buffers][most_axes];
    void* arguments[most_buffers];
    for (int n = 0; n < about->num_arguments; n++) {
        const halide_filter_argument_t& argument = about->arguments[n];
        for (int axis = 0, stride = 1; axis < argument.dimensions; axis++) {
            const int extent = *argument.buffer_estimates[2 * axis + 1];
            axes[n][axis] = halide_dimension_t(0, extent, stride);
            stride *= extent;
        }
        buffers[n].device = addresses[n];
        buffers[n].device_interface = halide_cuda_device_interface();
        buffers[n].type = argument.type;
        buffers[n].dimensions = argument.dimensions;
        buffers[n].dim = axes[n];
        arguments[n] = &buffers[n];
    }
    return pipeline_argv(arguments);
}

extern "C" int free_memory() { return halide_reuse_device_allocations(nullptr, false); }
