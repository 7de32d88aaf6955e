//! The allocators that are known, and what their functions do with their arguments.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use self::Role::*;

/// Each number is that of an argument.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// With this size.
    Allocates(usize),
    /// The size is the product of this argument and the next.
    AllocatesArray(usize),
    /// As `posix_memalign`.
    AllocatesThroughPointer,
    /// The block, and its new size.
    Resizes(usize, usize),
    ResizesArray(usize, usize),
    /// As `xallocx`, which returns the block's new size.
    ResizesInPlace,
    /// The block is the first argument.
    Frees,
}

type Named = (&'static str, Role);

/// Names that some libraries also offer with these prefixes.
const PREFIXED: [(&[&str], &[Named]); 3] = [
    (
        &["", "je_", "_rjem_", "tc_", "mi_"],
        &[
            ("malloc", Allocates(0)),
            ("calloc", AllocatesArray(0)),
            ("realloc", Resizes(0, 1)),
            ("reallocarray", ResizesArray(0, 1)),
            ("aligned_alloc", Allocates(1)),
            ("memalign", Allocates(1)),
            ("posix_memalign", AllocatesThroughPointer),
            ("valloc", Allocates(0)),
            ("pvalloc", Allocates(0)),
            ("free", Frees),
            ("free_sized", Frees),
            ("free_aligned_sized", Frees),
        ],
    ),
    (
        &["", "je_", "_rjem_"],
        &[
            ("mallocx", Allocates(0)),
            ("rallocx", Resizes(0, 1)),
            ("xallocx", ResizesInPlace),
            ("dallocx", Frees),
            ("sdallocx", Frees),
        ],
    ),
    (
        &["", "__rustc::"],
        &[
            ("__rust_alloc", Allocates(0)),
            ("__rust_alloc_zeroed", Allocates(0)),
            ("__rust_realloc", Resizes(0, 3)),
            ("__rust_dealloc", Frees),
        ],
    ),
];

/// Other names, by their role. Those that only call one of the rest need no entry.
const OTHERS: [(Role, &[&str]); 9] = [
    (
        Allocates(0),
        &[
            "operator new",
            "operator new[]",
            "tc_new",
            "tc_newarray",
            "tc_new_nothrow",
            "tc_newarray_nothrow",
            "tc_new_aligned",
            "tc_malloc_skip_new_handler",
            "mi_zalloc",
            "mi_malloc_small",
            "mi_zalloc_small",
            "mi_malloc_aligned",
            "mi_zalloc_aligned",
            "mi_malloc_aligned_at",
            "mi_new",
            "mi_new_nothrow",
            "mi_new_aligned",
        ],
    ),
    (
        Allocates(1),
        &["mi_heap_malloc", "mi_heap_zalloc", "mi_heap_malloc_aligned", "mi_heap_zalloc_aligned"],
    ),
    (AllocatesArray(0), &["mi_mallocn", "mi_calloc_aligned", "mi_new_n"]),
    (AllocatesArray(1), &["mi_heap_calloc", "mi_heap_mallocn", "mi_heap_calloc_aligned"]),
    (Resizes(0, 1), &["mi_rezalloc", "mi_reallocf", "mi_realloc_aligned", "mi_rezalloc_aligned"]),
    (Resizes(1, 2), &["mi_heap_realloc", "mi_heap_rezalloc", "mi_heap_realloc_aligned"]),
    (ResizesArray(0, 1), &["mi_reallocn", "mi_recalloc"]),
    (ResizesArray(1, 2), &["mi_heap_reallocn", "mi_heap_recalloc"]),
    (
        Frees,
        &[
            "operator delete",
            "operator delete[]",
            "cfree",
            "tc_cfree",
            "tc_delete",
            "tc_deletearray",
            "tc_delete_sized",
            "tc_deletearray_sized",
            "tc_delete_aligned",
            "mi_free_size",
            "mi_free_aligned",
            "mi_free_size_aligned",
        ],
    ),
];

/// The allocators' own libraries, and their functions in a static program, by how the names begin.
const LIBRARIES: [&str; 3] = ["libjemalloc", "libtcmalloc", "libmimalloc"];
const INTERNALS: [&str; 6] = ["je_", "_rjem_", "mi_", "_mi_", "tcmalloc::", "TCMalloc_"];

/// A process that has one of these functions has an allocator other than the C library's.
pub const SIGNATURES: [&str; 5] =
    ["::mallocx", "::je_mallocx", "::_rjem_mallocx", "::tc_malloc", "::mi_malloc"];

/// Every function with its role. Of several names for one address, the first here counts.
pub fn functions() -> Vec<(String, Role)> {
    let mut all = Vec::new();
    for (prefixes, names) in PREFIXED {
        for prefix in prefixes {
            all.extend(names.iter().map(|&(name, role)| (format!("{prefix}{name}"), role)));
        }
    }
    for (role, names) in OTHERS {
        all.extend(names.iter().map(|&name| (name.into(), role)));
    }
    all
}

/// The role of a function, by the name that a stack shows.
pub fn role_of(function: &str) -> Option<Role> {
    static ROLES: LazyLock<FxHashMap<String, Role>> =
        LazyLock::new(|| functions().into_iter().collect());
    ROLES.get(function.split('(').next()?.trim_start_matches("__libc_")).copied()
}

/// Whether a function's result is a new block. A slow path that `malloc` jumps to returns in its place.
pub fn returns_block(function: &str, image: &str) -> bool {
    let is_slow_path = || is_internal(function) || is_library(image) && function.starts_with(image);
    role_of(function).map_or_else(is_slow_path, Role::returns_block)
}

/// The names of the functions with some roles, as a POINT has them.
pub fn names(is_wanted: impl Fn(Role) -> bool) -> Vec<String> {
    functions().into_iter().filter(|it| is_wanted(it.1)).map(|it| format!("::{}", it.0)).collect()
}

/// `image` is a file's name without its directory.
pub fn is_library(image: &str) -> bool {
    LIBRARIES.iter().any(|start| image.starts_with(start))
}

pub fn is_internal(function: &str) -> bool {
    INTERNALS.iter().any(|start| function.starts_with(start))
}

impl Role {
    pub fn returns_block(self) -> bool {
        matches!(self, Allocates(_) | AllocatesArray(_) | Resizes(..) | ResizesArray(..))
    }

    /// Whether it may free the block in its first argument.
    pub fn may_free(self) -> bool {
        matches!(self, Frees | Resizes(0, _) | ResizesArray(0, _))
    }

    /// The argument with the block that it may give up.
    pub fn old_block(self) -> Option<usize> {
        match self {
            Resizes(block, _) | ResizesArray(block, _) => Some(block),
            ResizesInPlace | Frees => Some(0),
            Allocates(_) | AllocatesArray(_) | AllocatesThroughPointer => None,
        }
    }
}
