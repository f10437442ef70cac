/* The adapters. A figure marked "firmware" is not in the driver's source, so it is an assumption, and
 * so is every slot overhead but mlx5's. scripts/test-lib.sh reads the names and devices from here. */
#include "layer.h"

#define TYPE_1 IBV_DEVICE_MEM_WINDOW
#define TYPE_2 (IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B)

static const struct profile profiles[] = {
	{
		.name = "mlx5", .device = "rxe",
		.vendor = 0x02c9, /* Mellanox's OUI */
		/* hw/mlx5/main.c, mlx5_ib_query_device; providers/mlx5/mlx5.c has alloc_mw. */
		.window_flags = TYPE_2, .makes_windows = true,
		/* providers/mlx5/verbs.c, _sq_overhead and mlx5_calc_send_wqe: a slot has room for a
		 * bind and a length word, and may not exceed 1024 bytes (firmware). */
		.slot_overhead = 196, .most_inline = 828,
		.send_sges = 30, .receive_sges = 30, .read_sges = 30, .reads = 16, /* firmware */
		.rings = 1, /* hw/mlx5/qp.c, _create_user_qp */
	}, {
		.name = "bnxt_re", .device = "rxe", .vendor = 0x14e4,
		/* hw/bnxt_re/ib_verbs.c, bnxt_re_query_device; providers/bnxt_re has no alloc_mw. */
		.window_flags = TYPE_2,
		/* hw/bnxt_re/qplib_sp.c, bnxt_qplib_get_dev_attr, for slots of fixed size. Inline
		 * bytes take the elements' place: providers/bnxt_re/verbs.c, bnxt_re_get_sq_slots. */
		.send_sges = 6, .receive_sges = 6, .read_sges = 6, .reads = 126,
		.slot_overhead = 32, .most_inline = 96,
		.rings = 2, /* hw/bnxt_re/ib_verbs.c, bnxt_re_init_user_qp */
		.lacks_last_wqe_event = true, /* hw/bnxt_re/main.c raises it only for a pair that the adapter fails */
		.spare_slots = 129, /* providers/bnxt_re/verbs.c, bnxt_re_alloc_queues: BNXT_RE_FULL_FLAG_DELTA + 1 */
		.lacks_send_with_invalidate = true, /* providers/bnxt_re/main.h, bnxt_re_ibv_to_bnxt_wr_opcd */
	}, {
		.name = "hns", .device = "rxe", .vendor = 0x19e5,
		/* providers/hns has no alloc_mw, though hw/hns/hns_roce_main.c has. There
		 * hns_roce_query_device sets no window flags: to advertise them is the harder case. */
		.window_flags = TYPE_2,
		/* providers/hns/hns_roce_u_verbs.c, get_max_inline_data and set_ext_sge_param. The
		 * limit is the firmware's; a slot itself holds HNS_ROCE_V2_MAX_RC_INL_INN_SZ. */
		.inline_policy = INLINE_LOWERED, .slot_overhead = 32, .most_inline = 32,
		.send_sges = 32, .receive_sges = 32, .read_sges = 32, .reads = 128, /* firmware */
		.rings = 1, /* hw/hns/hns_roce_mr.c, mtr_alloc_bufs */
	}, {
		.name = "mana", .device = "rxe", .vendor = 0x1414,
		/* hw/mana/main.c, mana_ib_query_device, sets no window flags. Nothing in providers/mana
		 * reads max_inline_data or IBV_SEND_INLINE: see wr.c, mana_ib_post_send_request. */
		.inline_policy = INLINE_IGNORED, .slot_overhead = 48,
		.send_sges = 15, .receive_sges = 15, .read_sges = 15, .reads = 4, /* firmware */
		.rings = 5, /* providers/mana/qp.c, get_queue_size */
		.lacks_shared_receives = true, /* providers/mana/mana.c has no create_srq */
		.flushes_on_event = true, /* providers/mana/mana.c, mana_async_event */
		.posts_only_when_ready = true, /* providers/mana/wr.c, mana_ib_post_send and _recv */
	}, {
		.name = "irdma_roce", .device = "rxe", .vendor = 0x8086,
		/* With the limits of the E810, below. Type 2 windows, and shared receive queues that have no
		 * last-WQE event, are taken from the third generation as the harder case. */
		.window_flags = TYPE_2, .makes_windows = true,
		.rewrites_window_keys = true, /* providers/irdma/uverbs.c, irdma_upost_send */
		.lacks_last_wqe_event = true,
		.slot_overhead = 16, .most_inline = 101,
		.send_sges = 13, .receive_sges = 13, .read_sges = 13, .reads = 127,
		.rings = 1,
	}, {
		.name = "ionic", .device = "rxe", .vendor = 0x1dd8,
		/* Of Linux 6.18 and later: hw/ionic/ionic_ibdev.c, ionic_query_device, with ionic_ibdev.h.
		 * providers/ionic/ionic_verbs.c has alloc_mw, and no create_srq. */
		.window_flags = TYPE_2, .makes_windows = true, .lacks_shared_receives = true,
		.send_sges = 8, .receive_sges = 8, .read_sges = 8, .reads = 16,
		.slot_overhead = 32, .most_inline = 224, /* firmware: a slot of 256 bytes */
		.rings = 2, /* providers/ionic/ionic_verbs.c: one for sends, and one for receives */
	}, {
		.name = "irdma", .device = "siw", .vendor = 0x8086,
		.window_flags = TYPE_1, /* hw/irdma/verbs.c, irdma_query_device */
		/* The E810: hw/irdma/user.h and icrdma_hw.h, enforced by providers/irdma/uverbs.c,
		 * irdma_ucreate_qp. */
		.slot_overhead = 16, .most_inline = 101,
		.send_sges = 13, .receive_sges = 13, .read_sges = 13, .reads = 127,
		.rings = 1, /* hw/irdma/verbs.c, irdma_reg_user_mr_type_qp */
	}, {
		.name = "cxgb4", .device = "siw", .vendor = 0x1425,
		/* hw/cxgb4/provider.c, c4iw_query_device, with t4.h and cm.c's c4iw_max_read_depth;
		 * providers/cxgb4 has no alloc_mw. */
		.window_flags = TYPE_1,
		.send_sges = 17, .receive_sges = 4, .read_sges = 1, .reads = 32,
		.most_inline = 280, /* hw/cxgb4/qp.c, c4iw_create_qp */
		.rings = 0, /* hw/cxgb4/qp.c, alloc_host_sq: they are the kernel's memory */
	}, {
		.name = "qedr", .device = "siw", .vendor = 0x1077,
		/* hw/qedr/verbs.c: qedr_query_device sets no window flags, and qedr_check_qp_attrs
		 * refuses more than the network driver's IWARP_REQ_MAX_INLINE_DATA_SIZE. */
		.slot_overhead = 32, .most_inline = 128,
		.send_sges = 4, .receive_sges = 4, .read_sges = 4, .reads = 32, /* firmware */
		.rings = 2, /* hw/qedr/verbs.c, qedr_create_user_qp */
	}, {
		.name = "erdma", .device = "siw", .vendor = 0x1ded,
		/* hw/erdma/erdma_verbs.c, erdma_query_device and erdma_qp_validate_cap, with
		 * erdma_verbs.h. */
		.slot_overhead = 32, .most_inline = 96,
		.send_sges = 6, .receive_sges = 1, .read_sges = 1, .reads = 128,
		.rings = 2, /* hw/erdma/erdma_verbs.c, init_user_qp */
		.lacks_send_with_invalidate = true, /* providers/erdma/erdma_verbs.c, before rdma-core 60 */
	}, {
		.name = "efa", .device = "rxe", .vendor = 0x1d0f,
		/* providers/efa/verbs.c, efa_create_qp; hw/efa/efa_verbs.c, efa_qp_validate_attr.
		 * There efa_query_device leaves the Read limits at 0. */
		.lacks_connections = true,
		.send_sges = 2, .receive_sges = 3, .read_sges = 1, /* firmware */
	},
};

const struct profile *profile_named(const char *name)
{
	for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
		if (!strcmp(profiles[i].name, name))
			return &profiles[i];
	return NULL;
}
