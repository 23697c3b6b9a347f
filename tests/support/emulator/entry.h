// Follows a module's source, and exports the kernel that ENTRY names.

extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], __bss_start[], _end[];  // the linker's

template <class Function> struct Entry;

template <class... Parameters> struct Entry<void (*)(Parameters...)> {
    template <int... I> [[gnu::no_sanitize("thread")]] static void run(const char* const* parameters) {
        ENTRY<>(*(const Parameters*)parameters[I]...);
    }

    static constexpr machine::Kernel KERNEL_ = {
        run<__integer_pack(int(sizeof...(Parameters)))...>, __ehdr_start, __bss_start, _end, MOST_THREADS, {sizeof(Parameters)...}};
};

extern "C" [[gnu::visibility("default")]] const machine::Kernel emulated_kernel = Entry<decltype(&ENTRY<>)>::KERNEL_;
