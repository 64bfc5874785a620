// Code objects, and launches checked against their metadata.
#define _DEFAULT_SOURCE
#include <elf.h>
#include <string.h>

#include "double.h"

enum { BUFFER_POINTER = 1, BUFFER_SIZE = 2, END = 3 };

HIP_CALL(hipModuleLoadData, (Object **module, const Elf64_Ehdr *image), (module, image)) {
    TRY(check_not_capturing());
    REQUIRE(image && !memcmp(image, ELFMAG, SELFMAG), hipErrorInvalidImage, "the image is not an ELF file");
    // No length is passed. Like HIP, take the image to end with its section table.
    size_t nbytes = image->e_shoff + (size_t)image->e_shnum * image->e_shentsize;
    Object *loaded = create(MODULE, sizeof *loaded);
    Status status = callbacks.load(loaded, image, nbytes, gpus[current_device].chip);
    loaded->live = status == hipSuccess;
    REQUIRE(loaded->live, status, "the image is not a code object for this chip");
    *module = loaded;
    return hipSuccess;
}

HIP_CALL(hipModuleUnload, (Object *module), (module)) {
    TRY(check_not_capturing());
    TRY(destroy(module, MODULE));
    callbacks.unload(module);
    return hipSuccess;
}

HIP_CALL(hipModuleGetFunction, (Function **function, Object *module, const char *name),
         (function, module, name)) {
    REQUIRE(find(module, MODULE), hipErrorInvalidHandle, "an unknown or unloaded module");
    KernelInfo info;
    Status status = callbacks.describe(module, name, &info);
    REQUIRE(status != hipErrorNotFound, status, "no kernel has this symbol");
    REQUIRE(status == hipSuccess && info.argument_count <= MAX_ARGUMENTS, hipErrorInvalidValue,
            "the kernel's arguments are not a short row of pointers and scalars");
    *function = create(FUNCTION, sizeof **function);
    (*function)->module = module;
    (*function)->name = strdup(name);
    (*function)->info = info;
    return hipSuccess;
}

static Status check_geometry(const Launch *launch, uint32_t dynamic_lds_bytes) {
    const KernelInfo *info = &launch->function->info;
    uint64_t lanes = 1;
    for (int axis = 0; axis < 3; axis++) {
        uint64_t items = (uint64_t)launch->grid[axis] * launch->block[axis];
        REQUIRE(items > 0 && items <= UINT32_MAX, hipErrorInvalidConfiguration,
                "the grid is empty or too large");
        REQUIRE(!info->required_block[axis] || info->required_block[axis] == launch->block[axis],
                hipErrorInvalidValue, "the block size is not the kernel's");
        lanes *= launch->block[axis];
    }
    REQUIRE(lanes <= info->max_block, hipErrorInvalidValue, "the block size is above the kernel's limit");
    REQUIRE((uint64_t)info->lds_bytes + dynamic_lds_bytes <= MAX_LDS_BYTES, hipErrorInvalidValue,
            "too much LDS");
    return hipSuccess;
}

static Status read_arguments(Launch *launch, void **parameters, void **extra) {
    REQUIRE(!parameters && extra && extra[0] == (void *)BUFFER_POINTER && extra[2] == (void *)BUFFER_SIZE &&
                extra[4] == (void *)END,
            hipErrorInvalidValue, "the arguments are not packed in `extra`");
    size_t nbytes = *(size_t *)extra[3];
    REQUIRE(nbytes == launch->function->info.argument_count * sizeof(void *), hipErrorInvalidValue,
            "the argument layout is not the kernel's");
    if (nbytes) memcpy(launch->pointers, extra[1], nbytes);
    return hipSuccess;
}

static Status resolve(const Launch *launch, int device, void **addresses, size_t *sizes) {
    const Object *module = launch->function->module;
    REQUIRE(module->live, hipErrorInvalidHandle, "a kernel of an unloaded module");
    REQUIRE(module->device == device, hipErrorInvalidDevice, "a kernel of another device");
    const KernelInfo *info = &launch->function->info;
    for (uint32_t i = info->pointer_count; i < info->argument_count; i++) addresses[i] = (void *)launch->pointers[i];
    for (uint32_t i = 0; i < info->pointer_count; i++) {
        addresses[i] = backing(launch->pointers[i], 0, device, &sizes[i]);
        if (!addresses[i]) return hipErrorIllegalAddress;
    }
    return hipSuccess;
}

Status perform_launch(const Launch *launch, int device) {
    void *addresses[MAX_ARGUMENTS];
    size_t sizes[MAX_ARGUMENTS];
    TRY(resolve(launch, device, addresses, sizes));
    const Function *function = launch->function;
    Status status = callbacks.simulate(function->module, function->name, launch->grid, launch->block,
                                       function->info.argument_count, addresses, sizes);
    REQUIRE(status == hipSuccess, status, "the kernel faulted in the simulator");
    return hipSuccess;
}

Status read_node(const KernelNode *node, Launch *launch) {
    REQUIRE(find(node->function, FUNCTION), hipErrorInvalidHandle, "an unknown function");
    REQUIRE(node->parameters && !node->extra, hipErrorInvalidValue, "a node's arguments are not `kernelParams`");
    *launch = (Launch){.function = node->function};
    memcpy(launch->grid, node->grid, sizeof launch->grid);
    memcpy(launch->block, node->block, sizeof launch->block);
    for (uint32_t i = 0; i < node->function->info.argument_count; i++)
        launch->pointers[i] = *(uintptr_t *)node->parameters[i];
    return check_geometry(launch, node->lds_bytes);
}

HIP_CALL(hipModuleLaunchKernel,
         (Function *function, uint32_t gx, uint32_t gy, uint32_t gz, uint32_t bx, uint32_t by, uint32_t bz,
          uint32_t lds_bytes, void *stream, void **parameters, void **extra),
         (function, gx, gy, gz, bx, by, bz, lds_bytes, stream, parameters, extra)) {
    REQUIRE(find(function, FUNCTION), hipErrorInvalidHandle, "an unknown function");
    Launch launch = {function, {gx, gy, gz}, {bx, by, bz}, {0}};
    void *addresses[MAX_ARGUMENTS];
    size_t sizes[MAX_ARGUMENTS];
    TRY(check_geometry(&launch, lds_bytes));
    TRY(read_arguments(&launch, parameters, extra));
    TRY(resolve(&launch, current_device, addresses, sizes));
    return enqueue(stream, (Operation){.kind = LAUNCH, .launch = launch});
}
