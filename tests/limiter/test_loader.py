"""The limiter beside the dynamic loader: its lock, and libraries that reuse the driver's names."""

import subprocess

import pytest

from tests.limiter.standin import compile_c

SHARED = ("-shared", "-fPIC")
START = """
    static void start(void) {
        CUcontext context;
        cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
    }"""


def outcome(command, environment):
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=20)
    return ran.returncode, ran.stdout


@pytest.mark.parametrize(
    ("earlier_call", "call"),
    [
        pytest.param(
            "cuMemAlloc(&held, 1)",
            "cuMemAlloc(&held, 1ULL << 40)",
            id="a refusal reads the limit again",
        ),
        pytest.param(
            "cuMemAllocFromPoolAsync(&held, 1, pool, (CUstream)0xca)",
            "cuMemAllocFromPoolAsync(&held, 1, pool, NULL)",
            id="a pool needs further functions",
        ),
        pytest.param("0", "cuMemPoolDestroy(pool)", id="a function is called for the first time"),
    ],
)
def test_a_call_does_not_deadlock_with_a_constructor_that_calls_cuda(
    plain_rig, driver, tmp_path, earlier_call, call
):
    """The constructor holds the loader's lock while the main thread makes its call.

    The earlier call looks up the functions that the call needs before it takes a mutex.
    """
    plugin = f"""
        #include <cuda.h>
        #include <unistd.h>
        extern int is_loading;
        {START}
        __attribute__((constructor)) static void load(void) {{
            CUdeviceptr held;
            __atomic_store_n(&is_loading, 1, __ATOMIC_SEQ_CST);
            usleep(200000);
            start(), cuMemAllocAsync(&held, 1, NULL);
        }}"""
    program = f"""
        #include <cuda.h>
        #include <dlfcn.h>
        #include <pthread.h>
        #include <unistd.h>
        int is_loading;
        {START}
        static void *load(void *path) {{ return dlopen(path, RTLD_NOW); }}
        int main(int count, char **arguments) {{
            CUdeviceptr held;
            pthread_t loader;
            void *loaded;
            CUmemoryPool pool;
            CUmemPoolProps on_card = {{.location.type = CU_MEM_LOCATION_TYPE_DEVICE}};
            start(), cuMemPoolCreate(&pool, &on_card), {earlier_call};
            pthread_create(&loader, NULL, load, arguments[1]);
            while (!__atomic_load_n(&is_loading, __ATOMIC_SEQ_CST)) usleep(1000);
            {call};
            return pthread_join(loader, &loaded) || !loaded;
        }}"""
    cuda = driver / "libcuda.so.1"
    command = [
        compile_c(tmp_path / "program", cuda, "-rdynamic", "-pthread", "-ldl", source=program),
        compile_c(tmp_path / "plugin.so", *SHARED, cuda, source=plugin),
    ]
    assert outcome(command, plain_rig.share(1024)) == (0, "")


# This library keeps the driver's functions in exported variables, as cuew does.
WRANGLER = """
    #include <dlfcn.h>
    int (*cuInit)(), (*cuDevicePrimaryCtxRetain)(), (*cuCtxSetCurrent)(), (*cuMemAlloc_v2)();
    void *const in_a_table = &cuDevicePrimaryCtxRetain;
    void wrangle(void) {
        void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
        cuInit = dlsym(cuda, "cuInit"), cuCtxSetCurrent = dlsym(cuda, "cuCtxSetCurrent");
        void *retain = dlsym(cuda, "cuDevicePrimaryCtxRetain");
        **(void **const volatile *)&in_a_table = retain;
        cuMemAlloc_v2 = dlsym(cuda, "cuMemAlloc_v2");
    }"""
USER = """
    #include <stdio.h>
    extern int (*cuInit)(), (*cuDevicePrimaryCtxRetain)(), (*cuCtxSetCurrent)(), (*cuMemAlloc_v2)();
    void wrangle(void);
    #ifdef IN_CONSTRUCTOR
    __attribute__((constructor))
    #endif
    static void load(void) {
    #ifdef CHECKS_FIRST
        if (cuMemAlloc_v2) return;
    #endif
        wrangle();
    }
    int use(void) {
        void *context, *held;
    #ifndef IN_CONSTRUCTOR
        load();
    #endif
        cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
        printf("%d ", cuMemAlloc_v2(&held, 1UL << 29));
        return printf("%d", cuMemAlloc_v2(&held, 1UL << 29)) < 0;
    }"""
LINKED = "int use(void); int main(void) { return use(); }"
# Each argument but the last names a library that is opened, or fails to open, beforehand.
OPENING = """
    #include <dlfcn.h>
    int main(int count, char **arguments) {
        void *last;
        while (*++arguments) last = dlopen(*arguments, RTLD_NOW);
        return ((int (*)(void))dlsym(last, "use"))();
    }"""
HABITS = pytest.mark.parametrize(
    "habit",
    [(), ("-DIN_CONSTRUCTOR",), ("-DCHECKS_FIRST",), ("-DIN_CONSTRUCTOR", "-DCHECKS_FIRST")],
    ids=lambda flags: "".join(flags) or "plain",
)


def check_it_runs_and_is_limited(rig, *command):
    assert outcome(command, rig.environment) == (0, "0 0")
    assert outcome(command, rig.share(1024)) == (0, "0 2")


def program_using(library, way, folder):
    if way == "linked":
        return [compile_c(folder / "program", library, source=LINKED)]
    return [compile_c(folder / "program", "-ldl", source=OPENING), library]


@HABITS
@pytest.mark.parametrize("way", ["linked", "opened"])
def test_a_library_may_keep_the_drivers_functions_in_variables(plain_rig, tmp_path, way, habit):
    flags = (*SHARED, *habit, "-Wl,-z,relro,-z,now", "-ldl")
    library = compile_c(tmp_path / "both.so", *flags, source=WRANGLER + USER)
    check_it_runs_and_is_limited(plain_rig, *program_using(library, way, tmp_path))


@pytest.mark.parametrize("way", ["linked", "opened"])
@pytest.mark.parametrize("knows_the_type", [True, False], ids=["typed", "untyped"])
def test_a_sibling_library_may_use_those_variables(plain_rig, tmp_path, way, knows_the_type):
    wrangler = compile_c(tmp_path / "wrangler.so", *SHARED, "-ldl", source=WRANGLER)
    flags = (*SHARED, "-DIN_CONSTRUCTOR", "-DCHECKS_FIRST", *[wrangler] * knows_the_type)
    user = compile_c(tmp_path / "user.so", *flags, source=USER)
    root = compile_c(tmp_path / "root.so", *SHARED, "-Wl,--no-as-needed", user, wrangler)
    if way == "linked":
        command = [compile_c(tmp_path / "program", user, wrangler, source=LINKED)]
    else:
        command = program_using(root, way, tmp_path)
    check_it_runs_and_is_limited(plain_rig, *command)


def test_a_program_may_have_its_own_copy_of_those_variables(plain_rig, tmp_path):
    wrangler = compile_c(tmp_path / "wrangler.so", *SHARED, "-ldl", source=WRANGLER)
    flags = ("-DCHECKS_FIRST", "-fno-pie", "-no-pie", wrangler)
    program = compile_c(tmp_path / "program", *flags, source=USER + LINKED)
    assert "_COPY" in subprocess.check_output(["readelf", "--wide", "--relocs", program], text=True)
    check_it_runs_and_is_limited(plain_rig, program)


def test_a_library_is_repaired_after_a_dlopen_that_failed_halfway(plain_rig, tmp_path):
    source = "int missing(void); int call(void) { return missing(); }"
    broken = compile_c(tmp_path / "broken.so", *SHARED, source=source)
    wrangler = compile_c(tmp_path / "wrangler.so", *SHARED, "-ldl", source=WRANGLER)
    user = compile_c(tmp_path / "user.so", *SHARED, "-DCHECKS_FIRST", wrangler, source=USER)
    check_it_runs_and_is_limited(plain_rig, *program_using(broken, "opened", tmp_path), user)


def test_a_library_with_no_start_up_code_is_repaired_at_its_first_lookup(plain_rig, tmp_path):
    flags = (*SHARED, "-nostartfiles", "-ldl")
    library = compile_c(tmp_path / "bare.so", *flags, source=WRANGLER + USER)
    command = program_using("libcuda.so.1", "opened", tmp_path)
    check_it_runs_and_is_limited(plain_rig, *command, library)


def test_an_untyped_reference_to_a_function_keeps_the_wrapper(plain_rig, driver, tmp_path):
    source = f"""
        #include <cuda.h>
        #include <stdio.h>
        {START}
        int use(void) {{
            CUdeviceptr held;
            start();
            printf("%d ", cuMemAlloc(&held, 1UL << 29));
            return printf("%d", cuMemAlloc(&held, 1UL << 29)) < 0;
        }}"""
    user = compile_c(tmp_path / "user.so", *SHARED, "-fno-plt", source=source)
    needed = ("-Wl,--no-as-needed", user, driver / "libcuda.so.1")
    root = compile_c(tmp_path / "root.so", *SHARED, *needed)
    check_it_runs_and_is_limited(plain_rig, *program_using(root, "opened", tmp_path))
