# scripts/make-rpm defines package_version, from Cargo.toml.
%global debug_package %{nil}

Name:           rdmarpc
Version:        %{package_version}
Release:        1%{?dist}
Summary:        ONC RPC over RDMA and shared memory
License:        BSD-3-Clause
Source0:        %{name}-%{version}.tar.gz

BuildRequires:  cargo >= 1.90, gcc, make, lld, clang-devel, libtirpc-devel, krb5-devel, rdma-core-devel
# It has /etc/netconfig.
Requires:       libtirpc
# These are loaded only when they are needed.
Recommends:     libibverbs, librdmacm, krb5-libs

%description
A library with libtirpc's interface, for programs that are relinked with it
or started with "rdmarpc run". Their calls travel over RDMA or shared memory
where both ends allow, and over TCP elsewhere. Other programs are not affected.

%package devel
Summary:        Files for linking programs with rdmarpc
Requires:       %{name}%{?_isa} = %{version}-%{release}, libtirpc-devel

%description devel
The header, the static library, pkg-config files and the manual pages of the
functions that rdmarpc adds to libtirpc's.

# Neither package may be taken for libtirpc.
%global __provides_exclude_from ^%{_libdir}/rdmarpc/

%prep
%setup -q

%build
make library

%install
make install-files DESTDIR=%{buildroot} PREFIX=%{_prefix} BINDIR=%{_bindir} LIBDIR=%{_libdir} \
    INCLUDEDIR=%{_includedir} MANDIR=%{_mandir}
# rpm finds what a library provides and needs only if it is executable.
chmod 755 %{buildroot}%{_libdir}/librdmarpc.so.%{version}

%files
%license LICENSE
%doc README.md CHANGELOG.md docs
%{_bindir}/rdmarpc
%{_libdir}/librdmarpc.so.*
%dir %{_libdir}/rdmarpc
%{_libdir}/rdmarpc/rdmarpc
%{_libdir}/rdmarpc/libtirpc.so.3
%{_mandir}/man[17]/*

%files devel
%{_includedir}/rdmarpc.h
%{_libdir}/librdmarpc.so
%{_libdir}/librdmarpc.a
%{_libdir}/pkgconfig/rdmarpc.pc
%{_libdir}/rdmarpc/pkgconfig
%{_mandir}/man3/*
